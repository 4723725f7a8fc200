"""The fused route gives what the plain computation gives, whatever the module does and however it changes."""

import copy
import dataclasses
import random

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations, prune
from wrapper_cases import (
    Apply,
    Residual,
    UNet,
    assert_plain,
    block,
    convolutions_in,
    pictures,
    plain,
    random_case,
    ready,
    small_cnn,
    step,
)

import rotsym_ext as rs

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:the module runs on all views")


@settings(max_examples=100)
@given(st.integers(0, 10**6), st.booleans())
def test_random_modules_match_the_plain_computation(seed, training):
    wrapper, images = random_case(seed)
    assert_plain(wrapper.train(training and len(images) > 1), images)


@pytest.mark.parametrize("pool", [nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d])
def test_a_stock_cnn_runs_no_convolution_in_pytorch(pool):
    wrapper = rs.nn.Invariant(small_cnn(pool))
    assert convolutions_in(wrapper, pictures()) == []
    assert_plain(wrapper, pictures(grad=pool is nn.AdaptiveAvgPool2d))
    assert "2 convolutions" in repr(wrapper)
    assert ("global maximum)" in repr(wrapper)) == (pool is nn.AdaptiveMaxPool2d)


def test_repr_says_why_the_rest_is_not_fused():
    wrapper = rs.nn.Invariant(small_cnn())
    assert "from module 2, AdaptiveAvgPool2d, as the kernels have no such" in repr(wrapper)
    wrapper.module[1][1].train()
    assert "from module 1.1, BatchNorm2d, as it is in training mode" in repr(wrapper)
    wrapper.module[0].register_forward_hook(lambda *_: None)
    assert "fused: nothing\n  cannot be fused: from module 0, Sequential, as it has hooks" in repr(wrapper)


def test_what_gains_nothing_is_left_to_pytorch():
    stem = rs.nn.Invariant(ready(nn.Sequential(nn.Conv2d(3, 8, 7, 2, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1))))
    wide = rs.nn.Invariant(ready(nn.Sequential(block(3, 130), block(130, 130))))
    assert "left to PyTorch: from module 0, Conv2d, as one convolution without pooling" in repr(stem)
    assert "left to PyTorch: from module 1.0, Conv2d, as PyTorch is as fast on so wide" in repr(wide)
    for wrapper in (stem, wide):
        assert len(convolutions_in(wrapper, pictures(1, 3, 4, 4))) == 1
        assert_plain(wrapper, pictures(1, 3, 4, 4))


def _replace(module, index, layer):
    module[1][index] = ready(layer)


CHANGES = {
    "train": lambda m: m.train(),
    "one layer trains": lambda m: m[1][1].train(),
    "weights in place": lambda m: m[0][0].weight.data.mul_(-2),
    "statistics in place": lambda m: m[0][1].running_mean.add_(1),
    "a new weight": lambda m: setattr(m[0][0], "weight", nn.Parameter(pictures(4, 3, 5, 5) - 0.5)),
    "no bias": lambda m: setattr(m[0][0], "bias", None),
    "a stride": lambda m: setattr(m[0][0], "stride", (2, 2)),
    "an epsilon": lambda m: setattr(m[0][1], "eps", 0.5),
    "a new activation": lambda m: _replace(m, 2, nn.GELU()),
    "a new convolution": lambda m: _replace(m, 0, nn.Conv2d(4, 5, 1)),
    "a layer more": lambda m: m.insert(1, nn.Tanh()),
    "a patched forward": lambda m: setattr(m[1][2], "forward", torch.sin),
    "a forward hook": lambda m: m[1][0].register_forward_hook(lambda _, __, out: 2 * out),
    "a hook on a block": lambda m: m[0].register_forward_hook(lambda _, __, out: out + 1),
    "a hook on the module": lambda m: m.register_forward_pre_hook(lambda _, args: args[0].square()),
    "a backward hook": lambda m: m[1][0].register_full_backward_hook(lambda _, grads, __: (3 * grads[0],)),
    "a backward pre-hook": lambda m: m[1].register_full_backward_pre_hook(lambda _, grads: (3 * grads[0],)),
    "a hook on a weight": lambda m: m[0][0].weight.register_hook(lambda grad: 3 * grad),
    "weight norm": lambda m: parametrizations.weight_norm(m[0][0]),
    "spectral norm": lambda m: parametrizations.spectral_norm(m[0][0]).train(),
    "pruning": lambda m: prune.l1_unstructured(m[1][0], "weight", 0.5),
    "frozen weights": lambda m: m[0].requires_grad_(False),
    "channels last": lambda m: m.to(memory_format=torch.channels_last),
}


@pytest.mark.parametrize("budget", [None, 1])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_after_the_first_call_is_followed(change, budget):
    wrapper, twin = rs.nn.Invariant(small_cnn(), 4, memory_budget=budget), small_cnn()
    assert_plain(wrapper, pictures(), twin)
    for module in (wrapper.module, twin):
        with torch.random.fork_rng([]):
            change(module)
    assert_plain(wrapper, pictures(), twin)


def test_hooks_see_all_views_once():
    wrapper, seen = rs.nn.Invariant(small_cnn()), []
    images = pictures(5, 3, 64, 64)  # enough for a trial run
    wrapper.module[1][2].register_forward_hook(lambda module, args, out: seen.append(out.shape))
    wrapper(images)
    assert seen == [(40, 5, 32, 32)]
    with nn.modules.module.register_module_forward_pre_hook(lambda module, args: seen.append(module)):
        wrapper(images)
        assert "hooks are registered for all modules" in repr(wrapper)
    assert [each for each in seen if isinstance(each, nn.Module)] == list(wrapper.modules())


SETTINGS = {"gain": 2.0}
SCALE = 1.0


@dataclasses.dataclass
class Result:
    scores: torch.Tensor
    note: str = "kept"


class Net(nn.Module):
    """Each test gives it a forward."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 4, 3, padding=1), nn.Conv2d(4, 4, 3, padding=1)
        self.block, self.residual, self.unpadded = block(4, 4), Residual(nn.Conv2d(4, 4, 1)), nn.Conv2d(4, 4, 3)
        self.flag, self.calls, self.log = True, 0, []

    def features(self, x):
        return F.max_pool2d(self.second(F.relu(self.first(x))), 2).relu()

    def functional(self, x):
        x = F.dropout(self.features(x), training=self.training)
        return x.view(x.size(0), 4, -1).mean(-1)

    def reads_sizes(self, x):
        n, _, h, w = x.shape
        return F.interpolate(self.features(x), x.shape[-2:]).reshape(n, 4, h * w)[:, :, ::5]

    def uses_its_input_again(self, x):
        return {"a": self.features(x).amax((2, 3)) + x.mean((1, 2, 3))[:, None], "b": None}

    def changes_the_chain_in_place(self, x):
        y = self.second(self.first(x).relu())
        y *= 2
        y[:, 0] = 1
        return Result(y.sum((2, 3)))

    def follows_flags(self, x):
        y = self.features(x)
        return (y.sin() if self.flag else y.cos()) * SETTINGS["gain"] * SCALE

    def loses_a_border(self, x):
        return self.unpadded(self.unpadded(self.features(x)).relu()).view(x.size(0), -1)

    def skips(self, x):
        y = self.features(x)
        return self.block(y).mean((2, 3)) + self.residual(y).mean((2, 3))

    def changes_its_input_first(self, x):
        x -= 0.5
        return self.features(x)

    def changes_a_map_that_it_keeps(self, x):
        y = self.first(x)
        return self.second(F.relu(y, inplace=True)) + y

    def counts(self, x):
        self.calls += 1
        return self.features(x) * self.calls

    def logs(self, x):
        self.log.append(len(self.log))
        return self.features(x) * len(self.log)

    def branches_on_values(self, x):
        y = self.features(x)
        return y if y.sum() > 0 else -y

    def tests_a_type(self, x):
        return self.features(x) if isinstance(x, torch.Tensor) and torch.is_tensor(x) else None

    def tests_a_dtype(self, x):
        y = self.features(x)
        return y if y.dtype is torch.float64 else -y

    def tests_for_a_graph(self, x):
        y = self.features(x)
        return y if y.detach().grad_fn is None else -y

    def freezes_a_part(self, x):
        with torch.no_grad():
            y = self.features(x)
        return self.block(y)

    def draws(self, x):
        return self.features(x) * random.Random(self.calls).random()


def net_with(forward):
    return ready(type("Net", (Net,), {"forward": forward})())


FUSED = "functional reads_sizes uses_its_input_again changes_the_chain_in_place follows_flags loses_a_border skips"
OTHERS = (
    "changes_its_input_first changes_a_map_that_it_keeps counts logs branches_on_values tests_a_type freezes_a_part"
)


@pytest.mark.parametrize("name", [*FUSED.split(), *OTHERS.split(), "draws", "tests_a_dtype", "tests_for_a_graph"])
def test_a_forward_of_the_users_own(name):
    wrapper = rs.nn.Invariant(net_with(getattr(Net, name)), 4)
    twin = copy.deepcopy(wrapper.module)
    is_fused = "fused: first, relu, second" in repr(wrapper)
    assert is_fused == (name in FUSED.split())
    for _ in range(2):
        assert_plain(wrapper, pictures(grad=True), twin)
    assert (wrapper.module.calls, wrapper.module.log) == (twin.calls, twin.log)
    assert len(convolutions_in(wrapper, pictures())) <= len(convolutions_in(twin, pictures())) - 2 * is_fused


def test_flags_anywhere_are_read_at_each_call(monkeypatch):
    wrapper = rs.nn.Invariant(net_with(Net.follows_flags), 4)
    assert_plain(wrapper, pictures())
    wrapper.module.flag = False
    monkeypatch.setitem(SETTINGS, "gain", 3.0)
    monkeypatch.setitem(globals(), "SCALE", -1.0)
    assert_plain(wrapper, pictures())


class Keeps(nn.Module):
    def forward(self, x):
        self.last = x.mean((2, 3))
        return x, None


def reads_what_a_layer_kept(self, x):
    return self.keeps(self.features(x))[0].mean((2, 3)) + self.keeps.last


def asks_if_none(self, x):
    y, extra = self.keeps(self.features(x))
    return y if extra is None else -y


@pytest.mark.parametrize("forward", [reads_what_a_layer_kept, asks_if_none])
def test_what_an_untraced_layer_does_is_not_guessed(forward):
    module = net_with(forward)
    module.keeps = Keeps()
    wrapper, twin = rs.nn.Invariant(module, 4), copy.deepcopy(module)
    for images in (pictures(), 2 * pictures()):
        assert_plain(wrapper, images, twin)


TAPPED = None


def reads_a_global(self, x):
    self.block(self.features(x))
    return TAPPED


def reads_a_list(self, x):
    log = self.log
    self.block(self.features(x))
    return log[-1]


def reads_an_attribute(self, x):
    self.block(self.features(x))
    return self.tapped


@pytest.mark.parametrize("forward", [reads_a_global, reads_a_list, reads_an_attribute])
def test_what_a_hook_keeps_is_read_after_it_ran(forward):
    module = net_with(forward)

    def keep(_, __, output):
        global TAPPED
        TAPPED = module.tapped = output
        module.log.append(output)

    module.block[0].register_forward_hook(keep)
    wrapper = rs.nn.Invariant(module, 4)
    for images in (pictures(), 2 * pictures()):
        torch.testing.assert_close(wrapper(images), plain(wrapper, module, images))


class Doubled(nn.Conv2d):
    def forward(self, x):
        return 2 * super().forward(x)


class Standardised(nn.Conv2d):
    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(x, weight - weight.mean(), bias)


class Backwards(nn.Sequential):
    def forward(self, x):
        for layer in reversed(self):
            x = layer(x)
        return x


@pytest.mark.parametrize("kind", [Doubled, Standardised, nn.Conv2d])
@pytest.mark.parametrize("container", [nn.Sequential, Backwards])
def test_subclasses_keep_their_meaning(kind, container):
    module = ready(container(nn.Conv2d(3, 3, 3, padding=1), nn.ReLU(), kind(3, 3, 3, padding=1)))
    assert_plain(rs.nn.Equivariant(module, 4), pictures())


def test_a_u_net_fuses_as_far_as_its_first_skip():
    wrapper = rs.nn.Equivariant(ready(UNet()), 4)
    assert len(convolutions_in(wrapper, pictures())) == 4
    assert "as its input is used elsewhere too" in repr(wrapper)
    assert_plain(wrapper, pictures())


def test_amax_shares_the_images_gradient_among_equal_maxima():
    wrapper = rs.nn.Invariant(net_with(lambda self, x: self.features(x).amax((2, 3))), 4)
    assert_plain(wrapper, torch.ones(1, 3, 16, 16, dtype=torch.float64, requires_grad=True))


@pytest.mark.parametrize(
    ("last", "gains"),
    [(nn.Tanh(), True), (Apply(lambda x: x.view(len(x), -1)), False), (nn.Dropout(), False)],
)
def test_pytorch_gets_channels_last_views_where_that_changes_nothing(last, gains, monkeypatch):
    monkeypatch.setattr(rs.nn.chunks.schedule, "_TRIAL_WORK", 0)
    module = nn.Sequential(nn.Conv2d(3, 16, 3), nn.Tanh(), nn.Conv2d(16, 16, 3), last)
    wrapper, images, layouts = rs.nn.Invariant(module), pictures().float(), []
    results = []
    for function in (wrapper, lambda x: plain(wrapper, module, x)):
        with torch.random.fork_rng([]):
            results.append(step(function, module, images))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)
    monkeypatch.setattr(nn.Tanh, "forward", lambda _, x: layouts.append(x.is_contiguous()) or x)
    assert wrapper(images).is_contiguous()
    assert layouts[0] != gains
