"""What one layer or function does, in the kernels' terms, or why they cannot do it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from ..._native import MAX_KERNEL
from .inspection import acts_as, has_hooks


class Operation(NamedTuple):
    """The kinds, and their values:

    - "convolution" and "norm": the module.
    - "activation": the slope.
    - "pool": "max" or "avg".
    - "identity": none.
    - "global max": whether the two dimensions are kept.
    - "other": why the kernels cannot run it.
    """

    kind: str
    value: Any = None


_UNKNOWN = Operation("other", "the kernels have no such operation")


def read_operation(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Operation:
    """Of a call of a module, of a function, or of the tensor method that `target` names. The maps come first."""
    if not args:
        return _UNKNOWN
    if isinstance(target, nn.Module):
        return _read_module(target) if len(args) == 1 and not kwargs else _UNKNOWN
    try:
        return _FUNCTIONS[target](*args[1:], **kwargs) if target in _FUNCTIONS else _UNKNOWN
    except TypeError:  # arguments that the reader does not know
        return _UNKNOWN


def _read_module(module: nn.Module) -> Operation:
    if has_hooks(module):
        return Operation("other", "it has hooks")
    for kind, read in _MODULES:
        if isinstance(module, kind):
            return read(module) if acts_as(module, kind) else Operation("other", "it has a forward of its own")
    return _UNKNOWN


def _both(value: Any, expected: int) -> bool:
    """Whether a size, which may be given for each axis, is this on both."""
    return value in (expected, (expected,), (expected, expected), [expected], [expected, expected])


def pads_by_half(convolution: nn.Conv2d) -> bool:
    """As the kernels do."""
    size, padding = convolution.kernel_size[0], 0 if convolution.padding == "valid" else convolution.padding
    return padding == "same" or (size % 2 == 1 and _both(padding, size // 2))


def _convolution(module: nn.Conv2d) -> Operation:
    size, stride = module.kernel_size[0], module.stride
    if not _both(module.kernel_size, size) or not _both(stride, stride if isinstance(stride, int) else stride[0]):
        return Operation("other", "its kernel and stride must be square")
    if not _both(module.dilation, 1) or module.groups != 1:
        return Operation("other", "its dilation and groups must be 1")
    if size > MAX_KERNEL:
        return Operation("other", f"its kernel must be at most {MAX_KERNEL} wide")
    unpadded = (module.padding == "valid" or _both(module.padding, 0)) and size % 2 == 1 and _both(stride, 1)
    if not (unpadded or (pads_by_half(module) and module.padding_mode == "zeros")):
        ways = "by padding='same' or by half of an odd kernel, or have an odd kernel, stride 1 and no padding"
        return Operation("other", f"it must pad with zeros, {ways}")
    return Operation("convolution", module)


def _norm(module: nn.BatchNorm2d) -> Operation:
    if module.running_mean is None or module.running_var is None:
        return Operation("other", "it keeps no running statistics")
    return Operation("other", "it is in training mode") if module.training else Operation("norm", module)


def _relu(inplace: bool = False) -> Operation:
    return Operation("activation", 0.0)


def _leaky_relu(negative_slope: Any = 0.01, inplace: bool = False) -> Operation:
    if isinstance(negative_slope, (int, float)) and 0 <= negative_slope <= 1:
        return Operation("activation", float(negative_slope))
    return Operation("other", "its slope must be from 0 to 1")


def _pool(kind: str, size: Any, stride: Any, padding: Any, plain: bool) -> Operation:
    if _both(size, 2) and _both(stride or size, 2) and _both(padding, 0) and plain:
        return Operation("pool", kind)
    return Operation("other", "only plain 2×2 pooling with stride 2 can be fused")


def _max_pool(
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Operation:
    return _pool("max", kernel_size, stride, padding, _both(dilation, 1) and not ceil_mode and not return_indices)


def _avg_pool(
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Operation:
    return _pool("avg", kernel_size, stride, padding, not ceil_mode and divisor_override is None)


def _dropout(p: float = 0.5, training: bool = True, inplace: bool = False) -> Operation:
    return Operation("identity") if training is False or p == 0 else Operation("other", "it is in training mode")


def _adaptive_max_pool(output_size: Any, return_indices: bool = False) -> Operation:
    return Operation("global max", True) if _both(output_size, 1) and not return_indices else _UNKNOWN


def _amax(dim: Any = (), keepdim: bool = False) -> Operation:
    axes = [axis % 4 for axis in dim if isinstance(axis, int)] if isinstance(dim, (tuple, list)) else []
    is_global = sorted(axes) == [2, 3] and len(dim) == 2 and isinstance(keepdim, bool)
    return Operation("global max", keepdim) if is_global else _UNKNOWN


_MODULES: list[tuple[type[nn.Module], Callable[[Any], Operation]]] = [
    (nn.Conv2d, _convolution),
    (nn.ReLU, lambda m: _relu()),
    (nn.BatchNorm2d, _norm),
    (nn.MaxPool2d, lambda m: _max_pool(m.kernel_size, m.stride, m.padding, m.dilation, m.ceil_mode, m.return_indices)),
    (nn.AvgPool2d, lambda m: _avg_pool(m.kernel_size, m.stride, m.padding, m.ceil_mode, True, m.divisor_override)),
    (nn.LeakyReLU, lambda m: _leaky_relu(m.negative_slope)),
    (nn.AdaptiveMaxPool2d, lambda m: _adaptive_max_pool(m.output_size, m.return_indices)),
    (nn.Identity, lambda m: Operation("identity")),
    (nn.Dropout, lambda m: _dropout(m.p, m.training)),
    (nn.Dropout2d, lambda m: _dropout(m.p, m.training)),
    (nn.SyncBatchNorm, _norm),
]
_FUNCTIONS: dict[Any, Callable[..., Operation]] = {
    **dict.fromkeys([F.relu, torch.relu, torch.relu_, "relu", "relu_"], _relu),
    **dict.fromkeys([F.leaky_relu, F.leaky_relu_], _leaky_relu),
    **dict.fromkeys([F.max_pool2d, torch.max_pool2d], _max_pool),
    **dict.fromkeys([F.dropout, F.dropout2d], _dropout),
    **dict.fromkeys([torch.amax, "amax"], _amax),
    F.avg_pool2d: _avg_pool,
    F.adaptive_max_pool2d: _adaptive_max_pool,
}
