"""Chunks of views give what the plain computation gives, in memory that does not grow with the angles."""

import copy
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint
from wrapper_cases import (
    Apply,
    Convolutions,
    UNet,
    assert_plain,
    convolutions_in,
    loss_of,
    pictures,
    plain,
    random_case,
    ready,
    small_cnn,
    step,
)

import rotsym_ext as rs

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def unfused(*middle, outputs=2):
    layers = [nn.Tanh(), nn.Conv2d(3, 6, 3), *middle, nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return ready(nn.Sequential(*layers, nn.Linear(6, outputs)))


@settings(max_examples=80)
@given(st.integers(0, 10**6), st.booleans(), st.sampled_from([1, 200_000, 800_000]))
def test_random_modules_match_the_plain_computation(seed, training, budget):
    wrapper, images = random_case(seed, memory_budget=budget)
    assert_plain(wrapper.train(training and len(images) > 1), images)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("reduce", ["mean", "max", "logmeanexp"])
@pytest.mark.parametrize("kind", [rs.nn.Invariant, rs.nn.Equivariant])
def test_two_derivatives_are_those_of_one_run(kind, reduce, training):
    results = []
    for budget in (None, 1):
        wrapper = kind(ready(UNet(1)).train(training), 6, reduce=reduce, memory_budget=budget)
        images = pictures(2, 3, 6, 8, grad=True)
        first = step(wrapper, wrapper, images)
        (slope,) = torch.autograd.grad(loss_of(wrapper(images).sin()), images, create_graph=True)
        results.append((first, torch.autograd.grad(slope.square().sum(), list(wrapper.parameters()))))
        assert max(convolutions_in(wrapper, images)) == (2 if budget else 12)
    torch.testing.assert_close(*results)


def peak_bytes(function):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        function()
    events = [event for event in run.profiler.kineto_results.events() if event.name() == "[memory]"]
    sizes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor(sizes).cumsum(0).max())


@pytest.mark.parametrize(
    ("kind", "reduce", "training"),
    [
        ("Invariant", "mean", False),
        ("Invariant", "max", True),
        ("Equivariant", "mean", False),
        ("Equivariant", "max", False),
    ],
)
def test_memory_is_flat_in_the_angles(kind, reduce, training):
    module = nn.Sequential(nn.Tanh(), nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.Tanh()).train(training)
    images, peaks = pictures(1, 3, 32, 32).float(), []
    for angles in (8, 32):
        wrapper = getattr(rs.nn, kind)(module, angles, reduce=reduce, memory_budget=2**21)
        wrapper(images)
        peaks.append(peak_bytes(lambda: wrapper(images).sum().backward()))  # noqa: B023
    assert peaks[1] < 1.2 * peaks[0]


@pytest.mark.parametrize(("budget", "side"), [(1, 8), (None, 80)])
def test_only_the_winning_views_are_differentiated(budget, side, monkeypatch):
    wrapper = rs.nn.Invariant(unfused(outputs=1), 16, reduce="max", memory_budget=budget)
    images, batches = pictures(3, 3, side, side), []
    output = wrapper(images)
    monkeypatch.setattr(nn.Conv2d, "_conv_forward", lambda _, x, *w: batches.append(len(x)) or torch.conv2d(x, *w))
    output.sum().backward()
    assert sum(batches) == 3
    assert_plain(wrapper, images)


@pytest.mark.parametrize("middle", [[], [nn.BatchNorm2d(6)]])
@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_dropout_repeats_its_mask(reduce, middle):
    wrapper = rs.nn.Invariant(unfused(nn.Dropout(0.5), *middle).train(), 4, reduce=reduce, memory_budget=1)

    def repeatable(images):
        torch.manual_seed(0)
        return wrapper(images)

    with torch.random.fork_rng([]):
        assert torch.autograd.gradcheck(repeatable, pictures(2, 3, 4, 4, grad=True), fast_mode=True)
        twice = wrapper(pictures(1, 3, 6, 6).expand(2, -1, -1, -1))
        assert not torch.equal(twice[0], twice[1])
        assert not torch.equal(wrapper(pictures()), wrapper(pictures()))
    assert max(convolutions_in(wrapper, pictures())) == 2


OUTSIDE = torch.ones((), dtype=torch.float64, requires_grad=True)


class Counts(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x


class Checkpointed(nn.BatchNorm2d):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def hooked():
    layer = nn.Identity()
    layer.register_forward_hook(lambda _, __, x: x - x.mean(0))
    return layer


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (Apply(lambda x: x - x.mean(0)), "depends on the others"),
        (Apply(lambda x: x / len(x)), "on their number"),
        (Apply(lambda x: x * OUTSIDE), "neither its weight"),
        (Apply(lambda x: checkpoint(torch.sin, x, use_reentrant=True)), "reentrant"),
        (Checkpointed(6), "checkpoints batch norm"),
        (Apply(lambda x: x + 0 * random.random()), "Python's"),
        (nn.InstanceNorm2d(6, track_running_stats=True), "buffers"),
        (nn.utils.parametrizations.spectral_norm(nn.Conv2d(6, 6, 1)), "buffers"),
        (Counts(), "attributes"),
        (hooked(), "hooks"),
    ],
)
def test_a_module_that_chunks_would_change_runs_whole(layer, reason):
    wrapper = rs.nn.Invariant(unfused(layer).train(), 4, memory_budget=1)
    with pytest.warns(UserWarning, match=f"all views at once.*{reason}"):
        assert_plain(wrapper, pictures())
        assert set(convolutions_in(wrapper, pictures())) == {8}
    assert getattr(layer, "calls", 2) == 2


def test_what_the_kernels_save_counts_only_up_to_their_cap(monkeypatch):
    layers = [nn.Conv2d(3, 16, 3, padding=1), *(nn.Conv2d(16, 16, 3, padding=1) for _ in range(7))]
    wrapper, images = rs.nn.Equivariant(nn.Sequential(*layers), memory_budget=2**22), pictures(2, 3, 32, 32).float()
    assert "Recomputed" in wrapper(images).grad_fn.name()
    monkeypatch.setattr(rs.nn.chunks.schedule, "ACTIVATION_BUDGET", 2**18)
    assert "Recomputed" not in wrapper(images).grad_fn.name()


def test_by_default_batch_norm_keeps_the_views_together(monkeypatch):
    monkeypatch.setattr(rs.nn.chunks.schedule, "CPU_BUDGET", 1)
    for middle, batch in [([], 2), ([nn.BatchNorm2d(6)], 16)]:
        wrapper = rs.nn.Invariant(unfused(*middle).train())
        wrapper(pictures())
        assert set(convolutions_in(wrapper, pictures())) == {batch}


@pytest.mark.parametrize("options", [{}, {"affine": False, "momentum": None}, {"track_running_stats": False}])
def test_batch_norm_is_precise_in_channels_last(options):
    first = nn.Conv2d(3, 16, 1, bias=False)
    layers = [first, nn.BatchNorm2d(16, **options), nn.Tanh(), nn.Conv2d(16, 16, 3), nn.Softplus()]
    exact = ready(nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())).train()
    wrapper, images = rs.nn.Invariant(copy.deepcopy(exact).float(), 4), pictures(4, 3, 64, 64, grad=True)
    with Convolutions() as seen:
        found = step(wrapper, wrapper, images.float())
    assert seen.are_channels_last[-1]
    expected = step(lambda x: plain(wrapper, exact, x), exact, images)
    torch.testing.assert_close(found[::2], expected[::2], rtol=5e-6, atol=5e-7, check_dtype=False)
    torch.testing.assert_close(found[1], expected[1], rtol=1e-4, atol=2e-5, check_dtype=False)
    penalties = []
    for function, module in [(wrapper, wrapper), (lambda x: plain(wrapper, exact, x), exact)]:
        x = images.to(next(module.parameters()))
        (slope,) = torch.autograd.grad(loss_of(function(x)), x, create_graph=True)
        penalties.append(torch.autograd.grad(1e4 * slope.square().sum(), next(module.parameters())))
    torch.testing.assert_close(*penalties, rtol=1e-2, atol=1e-3 * penalties[1][0].abs().max(), check_dtype=False)


def test_the_backward_pass_recomputes_the_module_as_it_was():
    module, images = small_cnn(), pictures()
    wrapper = rs.nn.Invariant(module, reduce="logmeanexp", memory_budget=1)
    twin = ready(copy.deepcopy(module), seed=1)
    state = {f"module.{name}": value for name, value in twin.state_dict(keep_vars=True).items()}
    output = torch.func.functional_call(wrapper, state, images)
    wrapper.train()
    output += 1
    found = torch.autograd.grad(loss_of(output), list(twin.parameters()))
    torch.testing.assert_close(
        found, torch.autograd.grad(loss_of(plain(wrapper, twin, images)), list(twin.parameters()))
    )


def test_a_weight_changed_before_the_backward_pass_is_an_error():
    wrapper = rs.nn.Invariant(unfused(), memory_budget=1)
    output = wrapper(pictures())
    with torch.no_grad():
        wrapper.module[1].weight += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


@pytest.mark.parametrize("training", [False, True])
def test_chunks_are_recomputed_under_the_same_autocast(training):
    results = []
    for budget in (None, 1):
        wrapper = rs.nn.Invariant(unfused(nn.BatchNorm2d(6)).float().train(training), memory_budget=budget)
        results.append(step(torch.autocast("cpu")(wrapper), wrapper, pictures().float()))
    assert results[1][0][0].dtype == torch.bfloat16
    torch.testing.assert_close(*results, rtol=0.05, atol=0.02)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_runs_in_chunks(mode):
    wrapper, images = rs.nn.Invariant(unfused(), flip=True, memory_budget=1), pictures()
    with mode():
        wrapper(images)
        with Convolutions() as seen:
            output = wrapper(images)
    assert seen.batches == [2] * 16
    torch.testing.assert_close(output, plain(wrapper, wrapper.module, images))


class Stateful(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.change, self.plain, self.average = change, torch.zeros(()), nn.Parameter(torch.zeros(()))

    def forward(self, x, total, log, generator=None):
        self.change(self, x.detach().mean(), total, log, generator)
        return x.mean((2, 3)) * self.average


CHANGES = {
    "a weight": lambda m, x, *_: m.average.data.add_(x),
    "a plain tensor": lambda m, x, *_: m.plain.add_(x),
    "an argument": lambda m, x, total, *_: total.add_(x),
    "a list": lambda m, x, total, log, _: log.append(x),
    "its generator": lambda m, *_: torch.rand((), generator=m.generator),
    "a given generator": lambda *args: torch.rand((), generator=args[-1]),
}


@pytest.mark.filterwarnings("ignore:the module runs on all views")
@pytest.mark.parametrize("name", CHANGES)
def test_what_a_forward_changes_it_changes_once(name):
    states = []
    for run in (lambda m, *args: rs.nn.Invariant(m, 4, memory_budget=1)(*args), lambda m, *args: m(*args)):
        module, total, log, generator = Stateful(CHANGES[name]), torch.zeros(2, 1), [], torch.Generator()
        module.generator = generator if name == "its generator" else None
        given = generator if name == "a given generator" else None
        run(module, pictures(3, 3, 4, 4), total, log, given).sum().backward()
        states.append((module.average, module.plain, total, log, generator.get_state()))
    torch.testing.assert_close(*states)
