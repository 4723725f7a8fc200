"""Eager calls leave out the dispatcher, but never where it has a part to play."""

import pytest
import torch
from op_cases import Case
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

from rotsym_ext.ops import library

CASE = Case()


def step(inputs, grad=torch.ones_like):
    inputs = [x.detach().requires_grad_() for x in inputs]
    values = CASE.fused(*inputs).values
    return values, *torch.autograd.grad(values, inputs, grad(values))


def test_plain_calls_leave_it_out(device, monkeypatch):
    expected = step(CASE.inputs(device=device))
    for name in ("FUSED", "FUSED_BACKWARD"):
        monkeypatch.delattr(library, name)
    assert_close(step(CASE.inputs(device=device)), expected)
    with torch.inference_mode():
        assert_close(CASE.fused(*CASE.inputs(device=device)).values, expected[0])


@pytest.mark.parametrize("base", [TorchDispatchMode, TorchFunctionMode])
def test_modes_see_the_ops(device, base):
    seen = set()

    class Watch(base):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.add(op)
            return op(*args, **(kwargs or {}))

        __torch_function__ = __torch_dispatch__

    with Watch():
        step(CASE.inputs(device=device))
    assert library.FUSED in seen
    assert base is TorchFunctionMode or library.FUSED_BACKWARD in seen


def test_the_profiler_names_the_ops():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step(CASE.inputs())
    names = {event.name for event in profile.events()}
    assert {"rotsym_ext::rotate_conv_max", "rotsym_ext::rotate_conv_max_backward"} <= names


def test_lazily_negated_tensors(device):
    inputs = CASE.inputs(device=device)
    got = step([torch._neg_view(-x) for x in inputs], lambda values: torch._neg_view(-torch.ones_like(values)))
    assert_close(got, step(inputs))


def test_a_subclass_without_storage(device):
    first, second = CASE.inputs(device=device), [x * 2 for x in CASE.inputs(device=device)]
    got = step([TwoTensor(a, b) for a, b in zip(first, second, strict=True)])
    assert_close(([x.a for x in got], [x.b for x in got]), (step(first), step(second)))
