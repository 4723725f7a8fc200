"""Fused rotate, convolve and maximise kernels for PyTorch, and the classifiers built on them.

Importing the package registers its ops with torch. The other sub-packages load on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

from .lazy import submodules
from .ops import build_info, locate, rotate, rotate_conv_max, score_maps, unrotate

if TYPE_CHECKING:
    from . import data, learn, nn, scattering, studies
    from .benchmarking import benchmark
    from .learn.cnn.estimator import RotationInvariantClassifier
    from .studies.invariance import measure_invariance

_LAZY = {
    "benchmark": ".benchmarking",
    "RotationInvariantClassifier": ".learn.cnn.estimator",
    "measure_invariance": ".studies.invariance",
}

__all__ = [
    "RotationInvariantClassifier",
    "benchmark",
    "build_info",
    "data",
    "learn",
    "locate",
    "measure_invariance",
    "nn",
    "rotate",
    "rotate_conv_max",
    "scattering",
    "score_maps",
    "studies",
    "unrotate",
]


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(importlib.import_module(_LAZY[name], __name__), name)
    return submodules(__name__)(name)


def __dir__() -> list[str]:
    return __all__
