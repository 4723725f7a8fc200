"""Kohler and Walter's tables and rate of convergence, stability reports, and their plots."""

from ..lazy import submodules
from .paper import Candidate, candidates
from .rate import measure_rate
from .tables import reproduce_mnist_rot, reproduce_squares
from .theorem import Architecture, theorem_architecture

__all__ = [
    "Architecture",
    "Candidate",
    "candidates",
    "measure_rate",
    "reproduce_mnist_rot",
    "reproduce_squares",
    "theorem_architecture",
]

__getattr__ = submodules(__name__)
