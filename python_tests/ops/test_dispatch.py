"""Eager calls go through torch's dispatcher, and the package survives a change in torch's private names."""

import subprocess
import sys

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


RENAMED = """
import torch
from torch.autograd import forward_ad

hidden = [
    (torch._C, "_AutoDispatchBelowAutograd"),
    (torch._C, "_are_functorch_transforms_active"),
    (torch, "_convolution"),
    (forward_ad, "_current_level"),
]
kept = [getattr(*each) for each in hidden]
for each in hidden:
    delattr(*each)
import rotsym_ext as rs

for each, value in zip(hidden, kept):  # torch itself needs them
    setattr(*each, value)
images = torch.arange(4.0).view(1, 1, 2, 2).requires_grad_()
values = rs.rotate_conv_max(images, [torch.full((1, 1, 1, 1), 2.0)], [torch.ones(1)], torch.ones(1, 1)).values
print(values.item(), torch.autograd.grad(values, images)[0].flatten().tolist())
"""


def test_a_torch_without_our_private_names_gets_the_reference():
    ended = subprocess.run([sys.executable, "-c", RENAMED], capture_output=True, text=True, check=True)
    assert ended.stdout == "7.0 [0.0, 0.0, 0.0, 2.0]\n"
    assert "lacks _C._AutoDispatchBelowAutograd" in ended.stderr
