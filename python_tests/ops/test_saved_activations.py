"""A dense backward pass on the CPU reads saved activations, within a fixed budget, and gives the same gradients."""

import zlib
from dataclasses import replace

import pytest
import torch
from op_cases import CPU_BACK_ENDS, Case, assert_matches_reference, random_case, running_on, threads
from rounding_cases import straining_case
from test_rounding import assert_as_exact_as_direct
from torch.autograd.graph import saved_tensors_hooks
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from rotsym_ext.ops import activations
from rotsym_ext.ops.backends import cpu

MANY_HEADS = Case((16, 3, 16, 16), (24, 24, 32), (3, 3, 3), 32, {"angles": 4, "expand": False, "per_view": True})
SCORES = {"maxima": lambda *inputs: MANY_HEADS.fused(*inputs).values, "maps": MANY_HEADS.fused_maps}
either_output = pytest.mark.parametrize("function", SCORES.values(), ids=SCORES)


def trainable(case=MANY_HEADS, dtype=torch.float32, **options):
    return [x.requires_grad_() for x in case.inputs(dtype, **options)]


def gradients(outputs, inputs, **options):
    grad = torch.randn(outputs.shape, generator=torch.Generator().manual_seed(1)).to(outputs)
    return torch.autograd.grad(outputs, inputs, grad, **options)


def saving(function, inputs, change=lambda saved: saved):
    """The outputs, and the bytes of activations behind them, which the backward pass gets through `change`."""
    sizes = []

    def pack(tensor):
        if tensor.dtype is not torch.uint8:
            return tensor.detach()
        sizes.append(len(tensor))
        return change(tensor)

    with saved_tensors_hooks(pack, lambda tensor: tensor):
        return function(*inputs), sum(sizes)


def halve_budget(monkeypatch, function, inputs):
    monkeypatch.setattr(cpu, "ACTIVATION_BUDGET", saving(function, inputs)[1] // 2)


@pytest.mark.parametrize("tiles", ["dense_boxes", "sparse_boxes"])
@pytest.mark.parametrize("back_end", CPU_BACK_ENDS)
def test_maxima_of_random_cases(back_end, tiles, examples, monkeypatch):
    for number in examples(12):
        case = random_case(zlib.crc32(f"saved {back_end} {tiles} {number}".encode()), budget=1e7)
        integers = number % 4 == 3
        inputs = trainable(case, torch.float64 if integers else torch.float32, integers=integers)
        with running_on(back_end, tiles, winograd=number % 3 > 0, saves="always"), monkeypatch.context() as patch:
            if number % 2 == 0:
                halve_budget(patch, case.fused, inputs)
            assert_matches_reference(case, inputs, exact_indices=integers)


@pytest.mark.parametrize("back_end", CPU_BACK_ENDS)
def test_maps_of_random_cases(back_end, examples, monkeypatch):
    for number in examples(16):
        case = random_case(zlib.crc32(f"saved maps {back_end} {number}".encode()), budget=1e7)
        inputs = trainable(case, torch.float64, integers=number % 4 == 3)
        with running_on(back_end, winograd=number % 3 > 0, saves="always"), monkeypatch.context() as patch:
            if number % 2 == 0:
                halve_budget(patch, case.fused_maps, inputs)
            maps, expected = case.fused_maps(*inputs), case.score_maps(inputs)
            assert_close((maps, gradients(maps, inputs)), (expected, gradients(expected, inputs)), msg=str(case))


@pytest.mark.parametrize("back_end", CPU_BACK_ENDS[:2])
def test_the_guards_cover_what_was_saved(back_end, examples):
    for number in examples(30):
        with running_on(back_end, winograd=True, saves="always"):
            assert_as_exact_as_direct(*straining_case(number, torch.float32, pooled=number % 2 == 1))


@either_output
def test_the_backward_pass_reads_them(function):
    inputs, others = trainable(), []
    saving(function, trainable(replace(MANY_HEADS, seed=1)), others.append)
    misled, _ = saving(function, inputs, lambda _: others[0])
    assert not torch.allclose(gradients(misled, inputs)[1], gradients(function(*inputs), inputs)[1], atol=1)


@either_output
@pytest.mark.parametrize("back_end", CPU_BACK_ENDS[:2])
def test_any_number_of_threads_gives_the_same_bits(function, back_end, monkeypatch):
    inputs = trainable(replace(MANY_HEADS, shape=(5, 3, 30, 16)))

    def run(count):
        with threads(count):
            outputs = function(*inputs)
            return outputs, gradients(outputs, inputs)

    with running_on(back_end, saves="always"):
        halve_budget(monkeypatch, function, inputs)
        assert_close([run(2), run(7)], [run(1)] * 2, rtol=0, atol=0)


def test_the_budget_holds_at_any_number_of_angles(monkeypatch):
    monkeypatch.setattr(cpu, "ACTIVATION_BUDGET", 4 << 20)
    with running_on(CPU_BACK_ENDS[0], saves="always"):
        cases = [replace(MANY_HEADS, options={"angles": angles, "expand": False}) for angles in (1, 4, 16)]
        few, more, many = (saving(case.fused_maps, trainable(case))[1] for case in cases)
    assert 0 < few < more == many <= cpu.ACTIVATION_BUDGET
    assert sum(block.nbytes for block in activations._spare.values()) < 1.01 * cpu.ACTIVATION_BUDGET


def test_nothing_is_saved_for_few_winners_or_without_gradients(monkeypatch):
    monkeypatch.setattr(activations, "_allocate", None)
    few = replace(MANY_HEADS, heads=1, options={"angles": 4})
    assert few.fused(*trainable(few)).values.requires_grad
    with torch.no_grad():
        assert not MANY_HEADS.fused_maps(*trainable()).requires_grad


@either_output
def test_graphs_that_are_alive_keep_their_own(function):
    inputs = trainable()
    first = function(*inputs)
    expected = gradients(first, inputs, retain_graph=True)
    for scale in (2, 3):
        gradients(function(scale * inputs[0], *inputs[1:]), inputs)
    assert_close(gradients(first, inputs), expected, rtol=0, atol=0)


def test_few_results_with_a_gradient():
    inputs = trainable(dtype=torch.float64)
    ours, plain = (run(*inputs).values[3, 1, :2] for run in (MANY_HEADS.fused, MANY_HEADS.plain))
    assert_close(gradients(ours, inputs), gradients(plain, inputs))


def under_autocast(function):
    return torch.autocast("cpu")(function)


WORKFLOWS = {
    "compiled": lambda function: torch.compile(function, fullgraph=True, backend="aot_eager", dynamic=False),
    "checkpointed": lambda function: lambda *inputs: checkpoint(function, *inputs, use_reentrant=False),
    "autocast": under_autocast,
    "strided by a hook": lambda function: lambda *x: saving(function, x, lambda t: t.repeat_interleave(2)[::2])[0],
}


@either_output
@pytest.mark.parametrize("workflow", WORKFLOWS.values(), ids=WORKFLOWS)
def test_workflows_give_the_same_bits(function, workflow):
    inputs = trainable()
    assert_close(gradients(workflow(function)(*inputs), inputs), gradients(function(*inputs), inputs), rtol=0, atol=0)


@either_output
def test_a_backward_pass_that_is_mapped_or_differentiated(function):
    inputs = trainable(dtype=torch.float64)
    outputs = function(*inputs)
    expected = torch.autograd.grad(outputs, inputs, outputs.detach(), retain_graph=True)
    pull = torch.vmap(lambda grad: torch.autograd.grad(outputs, inputs, grad, retain_graph=True))
    assert_close([grad[0] for grad in pull(outputs.detach()[None])], list(expected))
    recorded = torch.autograd.grad(outputs, inputs, outputs.detach(), create_graph=True)
    assert_close(recorded, expected)
    assert torch.autograd.grad(recorded[0].square().sum(), inputs[1])[0].any()
