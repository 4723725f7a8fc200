"""Wrappers for any module, the fused op as a layer, and the four classifiers of Kohler and Walter."""

from .classifiers import DenseHeadCNN, MaxHeadCNN, MultiAngleCNN, QuarterTurnCNN
from .layer import RotateConvMax
from .wrappers import Equivariant, Invariant

__all__ = ["DenseHeadCNN", "Equivariant", "Invariant", "MaxHeadCNN", "MultiAngleCNN", "QuarterTurnCNN", "RotateConvMax"]
