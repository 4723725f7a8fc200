"""The paper's data sets, and readers for image files and folders."""

from ..lazy import submodules
from .hierarchical import HierarchicalModel, Simulation
from .mnist import RotatedDigits, load_mnist_rot, read_mnist, read_mnist_rot, rebuild_mnist_rot
from .squares import make_squares

__all__ = [
    "HierarchicalModel",
    "RotatedDigits",
    "Simulation",
    "load_mnist_rot",
    "make_squares",
    "read_mnist",
    "read_mnist_rot",
    "rebuild_mnist_rot",
]

__getattr__ = submodules(__name__)
