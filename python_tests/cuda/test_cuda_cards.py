"""The planner and the emulated kernels, given the properties of cards other than the one they were tuned on."""

import pytest
import torch
from cuda_cases import assert_exact
from emulation import EmulatedGpu, On
from op_cases import Case, assert_matches_reference, random_case

from rotsym_ext.ops.options import parse_options
from rotsym_ext.ops.plan import checked_plan

# Multiprocessors, the most shared memory for a block, and whether there is TF32.
CARDS = {"T4": (40, 64 * 1024, False), "V100": (80, 96 * 1024, False), "L4": (58, 99 * 1024, True)}
REGISTERS = 65536  # of a block, on all of them


def card(emulator, name, cudnn=False, **overrides):
    kernels = emulator.kernels
    return EmulatedGpu(kernels, kernels.DeviceInfo(*CARDS[name]), kernels.Overrides(**overrides), cudnn)


def planned(case, dtype=torch.float32):
    inputs = case.inputs(dtype, "meta")
    return checked_plan(inputs, parse_options(len(case.kernels), **case.options)), inputs[0]


@pytest.mark.parametrize("name", CARDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_planner_asks_only_for_what_the_card_has(emulator, name, dtype, examples):
    gpu, (_, shared_bytes, tf32) = card(emulator, name), CARDS[name]
    wide = [Case((8, 3, 64, 64), (width,) * 4, (3, 3, 5, 5), 10) for width in (4, 16, 64, 256)]
    for case in [*wide, *(random_case(seed, 1e10) for seed in examples(40))]:
        plan, images = planned(case, dtype)
        for schedule in filter(None, [gpu.forward_schedule(plan, images), gpu.backward_schedule(plan, images)]):
            assert schedule.shared_bytes <= shared_bytes, case
            assert schedule.threads * 32 * dtype.itemsize <= REGISTERS, case
            assert tf32 or not schedule.tensor_cores, case


def test_tensor_cores_cannot_be_forced_on_a_card_without_them(emulator):
    with pytest.raises(ValueError, match="no schedule"):
        card(emulator, "T4", tensor_cores=True).backward_schedule(*planned(Case()))


def test_a_t4_gives_the_references_results(emulator, examples):
    for seed in examples(8):
        assert_exact(card(emulator, "T4"), random_case(7500 + seed, 2e6))


@pytest.mark.parametrize("width", [16, 48])
def test_wide_networks_on_a_t4_run_in_full_float32(emulator, width):
    case, gpu = Case((1, 3, 10, 10), (width, width), (3, 5), 2, {"angles": 2}), card(emulator, "T4")
    assert (gpu.forward_schedule(*planned(case)) is None) == (width == 48)  # whose weights exceed 64 KB
    assert_matches_reference(On(gpu, case), case.inputs())
