"""Bring the contents of an earlier model file up to the present format."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from ..data.value_range import Encoding, ValueRange

# Version 1 kept one word for the scale: integers of up to 16 bits, floats within ±2, or larger floats. These are the
# largest values that a file may then have.
_VERSION_1_LIMITS = {"fractions": 2.0, "small": 12.0, "large": math.inf}


def migrate(header: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """In place. The model's answers stay the same."""
    if header["version"] == 1:
        limit = _VERSION_1_LIMITS[header["preprocessing"].pop("scale")]
        header["preprocessing"]["values"] = dataclasses.asdict(ValueRange(Encoding(), -limit, limit))
        header["classifier"]["values"] = None
        if header["kind"] == "cnn":
            _migrate_network(header["classifier"]["architecture"], tensors)
        if header["kind"] == "scattering":
            header["classifier"]["features"]["wavelet"] = "sector"
            tensors["limits_"] = torch.tensor([[-math.inf], [math.inf]]).repeat(1, len(tensors["channel_mean_"]))


def _migrate_network(architecture: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Version 1 had two experts of one shape on the whole frame, and divided their mean logits by a temperature."""
    side, heads = architecture["side"], architecture.pop("heads")
    shape = {name: architecture.pop(name) for name in ("widths", "kernel_sizes", "strides")}
    shape.update(size=side, turns=[0.0, 30.0, 60.0])
    trunks = [{"pool": "max", "features": heads, **shape}, {"pool": "mean", "features": shape["widths"][-1], **shape}]
    architecture.update(crop=1.0, size=side, trunks=trunks)
    for index, prefix in enumerate(("local.", "whole.")):
        for name in [name for name in tensors if name.startswith(prefix)]:
            tensors[f"convolutional.{index}.{name.removeprefix(prefix)}"] = tensors.pop(name)
    tensors["votes"] = (0.5 / tensors.pop("temperature")).repeat(2)
