"""Which of a call's further tensors are shared by all views, repeated for each image's views, or rotated with them.

A shape cannot tell: a table of ten classes looks like one row for each of ten images. So the user says, or a trial run
shows, or the call is refused.
"""

from collections.abc import Mapping
from itertools import combinations
from typing import NoReturn

import torch
from torch import Tensor, nn

from ..ops.options import Views
from .chunks.profile import with_own_arguments
from .chunks.randomness import seeded
from .chunks.replicas import trial_replica
from .chunks.trials import Trials, is_eager
from .nested import leaves
from .tracing.inspection import parameters_of
from .views.calls import Block, Call
from .views.fusion import run_module
from .views.pooling import Pooling

Declared = Mapping[str | int, str]  # a role for an argument's name or, where it has none, its position

_ROLES = ("share", "repeat", "rotate")
_MOST_IN_DOUBT = 4  # each subset of them may take a trial


def check_declared(module: nn.Module, declared: Declared) -> None:
    if not isinstance(declared, Mapping) or any(role not in _ROLES for role in declared.values()):
        raise ValueError(f'arguments must be a dict from names to "share", "repeat" or "rotate", got {declared!r}')
    parameters = parameters_of(module)
    if parameters and not any(each.kind in (each.VAR_KEYWORD, each.VAR_POSITIONAL) for each in parameters):
        names = [each.name for each in parameters[1:]]
        if unknown := [name for name in declared if name not in names]:
            raise ValueError(f"arguments names {unknown[0]!r}, but the module's further arguments are {names}")


def with_roles(module: nn.Module, pooling: Pooling, declared: Declared, trials: Trials) -> Call:
    """The call with a role for each further tensor."""
    call = pooling.call
    images, *tensors = call.tensors()
    names = _names(module, call)
    roles = [declared.get(name) or _evident_role(tensor, images) for name, tensor in zip(names, tensors, strict=True)]
    tensors = [_with_rows(*each, images.shape[0]) for each in zip(names, tensors, roles, strict=True)]
    call = call.with_tensors([images, *tensors])._replace(roles=tuple(roles))
    in_doubt = [index for index, role in enumerate(roles) if role == ""]
    if not in_doubt:
        return call
    repeated = () if images.shape[0] == 0 else None
    if is_eager(images) and images.shape[0] > 0 and len(in_doubt) <= _MOST_IN_DOUBT:
        shapes = tuple(tensor.shape for tensor in call.tensors())
        repeated = trials.recall(_fewest_repeated, module, pooling._replace(call=call), shapes)
    for index in in_doubt:
        name, tensor = names[index], tensors[index]
        if repeated is None:
            _refuse(name, tensor, "whether it has a row for each image")
        roles[index] = _role_after_trial(name, tensor, images, index in repeated or images.shape[0] == 0)
    return call._replace(roles=tuple(roles))


def _names(module: nn.Module, call: Call) -> list[str | int]:
    """Of the argument that holds each tensor."""
    parameters = parameters_of(module) if call.args else []
    known = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    named = [(known[place] if place < len(known) else place, value) for place, value in enumerate(call.args, 1)]
    return [name for name, value in [*named, *call.kwargs.items()] for _ in leaves(value)]


def _has_images_size(tensor: Tensor, images: Tensor) -> bool:
    return tensor.ndim >= 2 and tensor.shape[-2] == images.shape[2] and tensor.shape[-1] == images.shape[3]


def _evident_role(tensor: Tensor, images: Tensor) -> str:
    """Empty where it is in doubt."""
    if _has_images_size(tensor, images):
        return "rotate" if tensor.ndim >= 4 and tensor.shape[0] == 1 else ""
    return "" if tensor.ndim > 0 and tensor.shape[0] == images.shape[0] else "share"


def _with_rows(name: str | int, tensor: Tensor, role: str, count: int) -> Tensor:
    """One row stands for all images."""
    if role in ("", "share"):
        return tensor
    if tensor.ndim < (3 if role == "rotate" else 1) or (tensor.shape[0] != count and tensor.shape[0] != 1):
        raise ValueError(
            f"to {role} the argument {name!r}, it must have {'maps and ' * (role == 'rotate')}a first dimension of "
            f"1 or of the batch size, {count}; got the shape {tuple(tensor.shape)}"
        )
    return tensor.expand(count, *tensor.shape[1:])


def _role_after_trial(name: str | int, tensor: Tensor, images: Tensor, has_rows: bool) -> str:
    if _has_images_size(tensor, images):
        if has_rows and tensor.ndim != 3:  # tokens or an attention mask may have the images' size by chance
            return "rotate" if tensor.ndim > 3 else "repeat"
    elif tensor.ndim < 4 or min(tensor.shape[-2:]) == 1 or not (has_rows or images.shape[0] == 1):
        return "repeat" if has_rows else "share"
    _refuse(name, tensor, "whether it is a map that turns with the images")


def _refuse(name: str | int, tensor: Tensor, question: str) -> NoReturn:
    raise ValueError(
        f"the argument {name!r} has the shape {tuple(tensor.shape)}, and the wrapper cannot tell {question}. Give the "
        f'wrapper arguments={{{name!r}: "share"}} to pass it as it is, "repeat" to repeat its rows for each '
        'image\'s views, or "rotate" to turn its maps with the images'
    )


def _fewest_repeated(module: nn.Module, pooling: Pooling) -> tuple[int, ...] | None:
    """Of the tensors in doubt, those without which the module cannot take one image more. None if it never can."""
    call = pooling.call._replace(views=Views((0.0,), False, False, None))  # the images as they are
    count = len(call.images)
    others = call.tensors()[1:]
    possible = [index for index, role in enumerate(call.roles) if role == "" and len(others[index]) == count]
    one_more = [Block(slice(None), 0, 1), Block(slice(1), 0, 1)]
    replica = trial_replica(module)
    for repeated in (subset for size in range(len(possible) + 1) for subset in combinations(possible, size)):
        roles = [role or ("repeat" if index in repeated else "share") for index, role in enumerate(call.roles)]
        try:
            with torch.no_grad(), seeded(call.images.device, 0):
                copies = with_own_arguments(call)
                outputs = leaves(run_module(replica, copies._replace(roles=tuple(roles)), one_more))
        except Exception:  # any error of the module's may be the sign of a missing row
            continue
        if all(len(output) == count + 1 for output in outputs if output.ndim > 0):
            return repeated
    return None
