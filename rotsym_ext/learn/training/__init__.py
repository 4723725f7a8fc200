"""The training loop, its optimisers and devices, and model selection."""

from .devices import default_device, resolve_device
from .loop import predict, squared_error, train
from .recipe import Recipe
from .selection import Selection, error_rate, select_model

__all__ = [
    "Recipe",
    "Selection",
    "default_device",
    "error_rate",
    "predict",
    "resolve_device",
    "select_model",
    "squared_error",
    "train",
]
