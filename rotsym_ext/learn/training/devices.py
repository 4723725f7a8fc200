"""Which device to train and predict on."""

import functools
import warnings

import torch

CPU = torch.device("cpu")


@functools.cache
def _failure(device: torch.device) -> str | None:
    """Why torch cannot compute there. It also calls a GPU available for which its build holds no code."""
    try:
        if device != CPU:
            ones = torch.ones(1, 2, 3, 3, device=device)
            torch.conv2d(ones, ones).item()
    except Exception as error:  # each absent back end raises a type of its own
        return str(error).strip().partition("\n")[0].partition(". ")[0]
    return None


def _gpus() -> list[torch.device]:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [torch.device("cuda", index) for index in range(count)]


def default_device() -> torch.device:
    """The current GPU if torch can run on it, else another on which it can, else the CPU."""
    if not (gpus := _gpus()):
        return CPU
    for device in (torch.device("cuda"), *gpus):
        if _failure(device) is None:
            return device
    _warn_of_unusable_gpu(_failure(gpus[0]))
    return CPU


@functools.cache
def _warn_of_unusable_gpu(failure: str) -> None:
    warnings.warn(
        f"torch {torch.__version__} cannot run on this machine's GPU ({failure}), so the CPU is used. "
        "To use the GPU, install a build of torch that supports it.",
        stacklevel=3,
    )


def resolve_device(device: str | torch.device | None) -> torch.device:
    """The device that a user named, or the default for None. One that torch cannot run on is a ValueError."""
    if device is None:
        return default_device()
    try:
        named = torch.device(device)
    except (RuntimeError, TypeError):
        problem = "is not the name of a device"
    else:
        if named.type == "cuda" and not 0 <= (named.index or 0) < len(_gpus()):
            problem = f"is not among those that torch {torch.__version__} finds"
        elif (failure := _failure(named)) is not None:
            problem = f"cannot be used ({failure})"
        else:
            return named
    usable = [str(one) for one in (CPU, *_gpus()) if _failure(one) is None]
    raise ValueError(f"device {str(device)!r} {problem}; available: {', '.join(usable)}")
