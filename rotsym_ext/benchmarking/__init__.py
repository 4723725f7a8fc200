"""Time a module beside the same computation in plain PyTorch and other engines. See docs/benchmarking.md."""

from .comparison import benchmark
from .report import BenchmarkReport, Measurement

__all__ = ["BenchmarkReport", "Measurement", "benchmark"]
