"""Where TF32 may be used, and what the cuDNN route asks of torch's convolutions."""

import pytest
import torch
from cuda_cases import tf32_matrix_products
from emulation import On
from op_cases import Case, assert_matches_reference
from torch.utils._python_dispatch import TorchDispatchMode

from rotsym_ext.ops.options import parse_options
from rotsym_ext.ops.plan import checked_plan

NARROW, WIDE = (Case((1, 6, 6, 6), (width,) * 2, (3, 3), 6, {"angles": 1, "groups": 2}) for width in (4, 32))


class Convolutions(TorchDispatchMode):
    """Collects the dtype and flags of every convolution."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if "conv" in op.name():
            named = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False))
            self.calls.append({**named, "dtype": args[0].dtype})
        return op(*args, **(kwargs or {}))

    def values(self, name):
        return {call[name] for call in self.calls}


def convolutions(emulator, case):
    with Convolutions() as seen:
        On(emulator.gpu(cudnn=True), case).fused(*case.inputs())
    assert len(seen.calls) == 3
    return seen


@pytest.mark.parametrize(
    ("case", "flags", "override", "expected"),
    [
        (WIDE, {}, "", True),
        (WIDE, {}, "1", True),
        (NARROW, {}, "", False),
        (WIDE, {"allow_tf32": False}, "", False),
        (WIDE, {"enabled": False}, "", False),
        (WIDE, {}, "0", False),
    ],
)
def test_both_passes_and_both_routes_agree_on_tf32(emulator, monkeypatch, case, flags, override, expected):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", override)
    gpu, inputs = emulator.gpu(), case.inputs()
    plan = checked_plan(inputs, parse_options(2, **case.options))
    with torch.backends.cudnn.flags(**{"enabled": True, "allow_tf32": True, **flags}):
        assert gpu.forward_schedule(plan, inputs[0]).tensor_cores == expected
        assert gpu.backward_schedule(plan, inputs[0]).tensor_cores == expected
        assert convolutions(emulator, case).values("allow_tf32") == {expected}
        if not expected:
            assert_matches_reference(On(gpu, case), inputs)


def test_cudnn_is_deterministic_whatever_torchs_flags(emulator):
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, deterministic=False):
        seen = convolutions(emulator, WIDE)
    assert (seen.values("deterministic"), seen.values("benchmark")) == ({True}, {False})


def test_without_cudnn_the_setting_for_matrix_products_does_not_bring_tf32(emulator):
    with torch.backends.cudnn.flags(enabled=False):
        assert convolutions(emulator, NARROW).values("dtype") == {torch.float32}
    with torch.backends.cudnn.flags(enabled=False), tf32_matrix_products():
        seen = convolutions(emulator, NARROW)
        assert (seen.values("dtype"), seen.values("cudnn_enabled")) == ({torch.float64}, {False})
        assert_matches_reference(On(emulator.gpu(cudnn=True), NARROW), NARROW.inputs())


def test_without_cudnn_the_fused_kernel_takes_all_that_it_can(emulator):
    case, gpu = Case((64, 3, 64, 64), (4,) * 12, (7,) * 12, 2), emulator.gpu(cudnn=None)
    inputs = case.inputs(device="meta")
    plan = checked_plan(inputs, parse_options(12, **case.options))
    assert gpu.forward_schedule(plan, inputs[0]) is None
    with torch.backends.cudnn.flags(enabled=False):
        assert gpu.forward_schedule(plan, inputs[0]) is not None
