"""Which code serves a device: its kernels where they load, and otherwise the reference."""

import functools
import warnings
from types import ModuleType

import torch

from ... import _native
from ..torch_internals import MISSING, constant_under_compile
from . import cpu, cuda, fallback
from .gpu import gpu_at

KERNELS = {"cpu": cpu, "cuda": cuda}  # the devices for which the ops are registered

_REINSTALL = (
    "To get the kernels, install rotsym_ext again on this machine with ROTSYM_CUDA=on, and with an nvcc on PATH "
    "that supports this GPU and is no newer than its driver."
)


def _obstacle(device: torch.device) -> str | None:
    """Why the kernels cannot run on a device, and how to get them. Each GPU of a machine has its own answer."""
    if MISSING:
        return f"torch {torch.__version__} lacks {', '.join(MISSING)}. Update rotsym_ext, or use an earlier torch."
    if device.type != "cuda" or device.index >= torch.cuda.device_count():  # only fake tensors lie on an absent GPU
        return None
    if torch.version.hip:  # ROCm's devices are called "cuda" too
        return "its kernels do not support ROCm. They need an NVIDIA GPU and nvcc."
    if not _native.cuda_architectures:
        return f"it was built without CUDA kernels. {_REINSTALL}"
    try:
        gpu_at(device.index)
    except RuntimeError as error:
        name = torch.cuda.get_device_name(device)
        return f"its kernels, built for {_native.cuda_architectures}, do not load on {name} ({error}). {_REINSTALL}"
    return None


@functools.cache
def _warn_once(obstacle: str) -> None:
    warnings.warn(f"rotsym_ext takes the slow plain-PyTorch path, because {obstacle}", stacklevel=1)


@functools.cache
def backend(device: torch.device) -> ModuleType:
    if device.type not in KERNELS:
        return fallback
    if obstacle := _obstacle(device):
        _warn_once(obstacle)
        return fallback
    return KERNELS[device.type]


@constant_under_compile
def has_kernels(device: torch.device) -> bool:
    return backend(device) is not fallback
