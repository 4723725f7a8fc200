"""Tensors as every back end takes and returns them."""

from collections.abc import Sequence

import torch
from torch import Tensor

_HALVES = (torch.float16, torch.bfloat16)


def dense(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Contiguous float32 or float64. The caller keeps them alive while native code runs."""
    if tensors[0].dtype in _HALVES:
        tensors = [tensor.float() for tensor in tensors]
    return [tensor.contiguous() for tensor in tensors]


def addresses(tensors: Sequence[Tensor | None]) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


def empty_gradients(data: Sequence[Tensor], needed: Sequence[bool]) -> list[Tensor | None]:
    return [
        torch.empty_like(tensor, memory_format=torch.contiguous_format) if need else None
        for tensor, need in zip(data, needed, strict=True)
    ]


def narrowed(result: Tensor, dtype: torch.dtype) -> Tensor:
    return result.to(dtype) if dtype in _HALVES else result
