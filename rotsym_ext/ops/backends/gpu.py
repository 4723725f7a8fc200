"""A GPU as the kernels see it, and the schedules that they follow on it."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ... import _native


@dataclass(frozen=True, eq=False)
class Gpu:
    """Tests and tuning make their own, to put the emulator in its place or to overrule the planner."""

    kernels: Any  # the extension's `cuda` module
    info: Any  # a `kernels.DeviceInfo`
    overrides: Any
    cudnn: bool | None = None  # for the forward pass; None leaves it to the cost estimates

    def launch(self, kernel: Callable[..., None], data: Tensor, *arguments: Any) -> None:
        """Calls one of `kernels` on the device of `data` and its current stream."""
        index = data.get_device()
        with torch.cuda.device(index):
            kernel(*arguments, (index, torch.cuda.current_stream(index).cuda_stream))

    def forward_schedule(self, plan: _native.Plan, images: Tensor) -> Any:
        """None where the pass should go through cuDNN."""
        return _forward_schedule(self, plan, torch.backends.cudnn.enabled, *_needs(images))

    def backward_schedule(self, plan: _native.Plan, images: Tensor) -> Any:
        return _backward_schedule(self, plan, *_needs(images))

    def uses_tf32(self, plan: _native.Plan, images: Tensor) -> bool:
        return self.kernels.uses_tf32(plan, self.kernels.Request(self.info, *_needs(images), self.overrides))


@functools.cache
def gpu_at(index: int) -> Gpu:
    """Raises RuntimeError where the kernels do not load."""
    with torch.cuda.device(index):
        return Gpu(_native.cuda, _native.cuda.query_device(index), _native.cuda.Overrides())


def _needs(images: Tensor) -> tuple[int, bool, bool]:
    """The batch size, whether in float64, and whether torch's own convolutions may use TF32."""
    tf32 = (
        torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
        and torch.backends.cudnn.enabled  # that setting is cuDNN's alone
        and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"  # which NVIDIA's libraries obey above all settings
    )
    return images.shape[0], images.dtype is torch.float64, tf32


@functools.lru_cache(maxsize=256)
def _forward_schedule(gpu: Gpu, plan: _native.Plan, cudnn_enabled: bool, *needs: Any) -> Any:
    request = gpu.kernels.Request(gpu.info, *needs, gpu.overrides)
    schedule = None if gpu.cudnn else gpu.kernels.schedule_forward(plan, request)
    if schedule is None or gpu.cudnn is not None or not cudnn_enabled:
        return schedule
    return None if gpu.kernels.cudnn_cycles(plan, request) < schedule.cycles else schedule


@functools.lru_cache(maxsize=256)
def _backward_schedule(gpu: Gpu, plan: _native.Plan, *needs: Any) -> Any:
    return gpu.kernels.schedule_backward(plan, gpu.kernels.Request(gpu.info, *needs, gpu.overrides))
