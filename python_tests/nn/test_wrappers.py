"""What the wrappers take and return, their symmetries, their checkpoints and their errors."""

import collections
import dataclasses
import types

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from wrapper_cases import Apply, UNet, assert_plain, convolutions_in, pictures, plain, ready, small_cnn

import rotsym_ext as rs
from rotsym_ext.nn import Equivariant, Invariant

REDUCTIONS = ["mean", "max", "logmeanexp"]
pytestmark = pytest.mark.filterwarnings("ignore:the module runs on all views")
BOTH_BUDGETS = pytest.mark.parametrize("budget", [None, 1])


def turned(images):
    return images.rot90(1, (-2, -1))


@settings(max_examples=40)
@given(
    st.tuples(st.integers(6, 15), st.integers(6, 15)),
    st.fixed_dictionaries(
        {
            "angles": st.sampled_from([4, 8, 12]),
            "flip": st.booleans(),
            "expand": st.booleans(),
            "reduce": st.sampled_from(REDUCTIONS),
            "interpolation": st.sampled_from(["bilinear", "nearest"]),
        }
    ),
    st.integers(1, 3),
)
def test_quarter_turns_and_mirrors_are_exact(size, options, stride):
    images = pictures(1, 3, *size)
    invariant = Invariant(small_cnn(), **options)
    equivariant = Equivariant(ready(nn.Conv2d(3, 2, 3, stride, 1)), **options)
    for move in [turned, lambda x: x.flip(-1)][: 1 + options["flip"]]:
        torch.testing.assert_close(invariant(move(images)), invariant(images))
        torch.testing.assert_close(equivariant(move(images)), move(equivariant(images)))


@pytest.mark.parametrize("expand", [False, True])
@pytest.mark.parametrize("size", [(32, 32), (32, 48), (40, 24)])
@pytest.mark.parametrize("shrink", [2, 4])
def test_maps_of_a_lower_resolution_come_back_in_place(size, expand, shrink):
    y, x = torch.meshgrid(*(torch.arange(side, dtype=torch.float64) for side in size), indexing="ij")
    ramp, module = (y + 2 * x)[None, None], nn.AvgPool2d(shrink)
    found, expected = Equivariant(module, expand=expand)(ramp), module(ramp)
    assert found.shape == expected.shape
    inner = ..., *[slice(side // 4, -side // 4) for side in found.shape[2:]]  # borders are blended with the fill
    torch.testing.assert_close(found[inner], expected[inner], rtol=0, atol=0.05)


def test_the_log_mean_exp_of_maps_is_over_the_views_that_cover_a_pixel():
    module, images = ready(nn.Conv2d(3, 2, 3, padding=1)), pictures()
    views = rs.rotate(images, expand=False, fill="reflect", interpolation="bilinear")
    maps = rs.unrotate(module(views.flatten(0, 1)).unflatten(0, (2, 8)), (12, 12), expand=False, reduce=None)
    found = Equivariant(module, reduce="logmeanexp")(images)
    torch.testing.assert_close(found[..., 6, 6], maps[..., 6, 6].exp().mean(1).log())
    torch.testing.assert_close(found[..., 0, 0], maps[:, ::2, :, 0, 0].exp().mean(1).log())


@BOTH_BUDGETS
@pytest.mark.parametrize("fill", ["reflect", [0.1, 0.2, 0.3]])
@pytest.mark.parametrize(("size", "expand"), [((32, 64), False), ((32, 32), True), ((64, 32), True)])
def test_a_u_net_that_needs_multiples_of_32(size, expand, fill, budget):
    module, images = ready(UNet(5)).train(), pictures(1, 3, *size)
    wrapper = Equivariant(module, 4, expand=expand, fill=fill, memory_budget=budget)
    with torch.no_grad():
        maps = wrapper(images)
        assert module.down[0][1].num_batches_tracked == 1
        assert maps.shape == (1, 2, *size)
        torch.testing.assert_close(wrapper(turned(images)), turned(maps))


def test_a_padded_canvas_keeps_the_maps_in_place():
    module = Apply(lambda x: x + 0 * F.interpolate(F.avg_pool2d(x, 32), scale_factor=32))
    images = pictures(1, 3, 32, 64)
    torch.testing.assert_close(Equivariant(module, 4, expand=True)(images), images)


Pair = collections.namedtuple("Pair", "scores maps")


@dataclasses.dataclass(frozen=True)
class Frozen:
    scores: torch.Tensor
    maps: torch.Tensor


@BOTH_BUDGETS
@pytest.mark.parametrize("kind", [Invariant, Equivariant])
@pytest.mark.parametrize(
    "pack",
    [
        lambda scores, maps: (scores, None, [maps, 3], "text"),
        lambda scores, maps: collections.OrderedDict(scores=scores, inner={"maps": maps}),
        lambda scores, maps: types.SimpleNamespace(scores=scores, maps=maps),
        Pair,
        Frozen,
    ],
)
def test_containers_keep_their_types(pack, kind, budget):
    module = nn.Sequential(ready(nn.Conv2d(3, 2, 3, padding=1)), Apply(lambda x: pack(x.mean((2, 3)), x.tanh())))
    wrapper = kind(module, memory_budget=budget)
    assert type(wrapper(pictures())) is type(module(pictures()))
    assert_plain(wrapper, pictures())


@BOTH_BUDGETS
def test_scalars_are_kept_and_whole_numbers_vote(budget):
    def outputs(x):
        return x.mean(), (x[:, 0, 0, 0] > -1) * 7, x[:, 0] > 0.5, x.argmax(1, keepdim=True), x[:, 0]

    images = pictures()
    loss, constant, mask, labels, grey = Equivariant(Apply(outputs), 4, memory_budget=budget)(images)
    torch.testing.assert_close((loss, constant, mask, labels, grey), outputs(images))
    votes = Equivariant(Apply(lambda x: x.argmax(1)), 8)
    assert torch.equal(votes(turned(images)), turned(votes(images)))
    assert torch.equal(votes(images)[:, 0, 0], images.argmax(1)[:, 0, 0])


@BOTH_BUDGETS
def test_a_hugging_face_model(budget):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1], layer_type="basic")
    model, images = ready(transformers.ResNetForImageClassification(config)), pictures(2, 3, 16, 16)
    wrapper = Invariant(model, 4, memory_budget=budget)
    assert_plain(wrapper, images)
    output = wrapper(pixel_values=images, labels=torch.tensor([0, 1]), output_hidden_states=True)
    assert type(output) is type(model(images))
    assert (output.loss.shape, output["hidden_states"][0].shape) == ((), (2, 4, 4, 4))
    torch.testing.assert_close(output.logits, wrapper(turned(images)).logits)


def test_a_transformer_that_collects_its_hidden_states_runs_in_chunks():
    transformers = pytest.importorskip("transformers")
    config = transformers.Dinov2Config(hidden_size=4, num_hidden_layers=1, num_attention_heads=1, image_size=14)
    model, images = transformers.Dinov2Model(config).double().eval(), pictures(1, 3, 14, 14)
    wrapper = Invariant(model, 4, memory_budget=1)
    expected = plain(wrapper, lambda x: model(x, output_hidden_states=True), images)
    torch.testing.assert_close(wrapper(images, output_hidden_states=True), expected)
    assert convolutions_in(lambda: wrapper(images, output_hidden_states=True)) == [2, 2]


@pytest.mark.parametrize("build", [small_cnn, lambda: ready(nn.BatchNorm2d(3)), lambda: Invariant(small_cnn())])
@pytest.mark.parametrize("parent", [lambda child: child, lambda child: nn.Sequential(nn.Conv2d(3, 3, 1), child)])
def test_checkpoints_pass_between_the_module_and_its_wrapper(parent, build):
    module = build()
    bare, wrapped = parent(ready(build(), seed=1)), parent(Invariant(module))
    assert [id(each) for each in Invariant(module).parameters()] == [id(each) for each in module.parameters()]
    assert list(wrapped.state_dict()) == list(bare.state_dict())
    for source, target in [(bare, wrapped), (ready(wrapped, seed=2), bare)]:
        target.load_state_dict(ready(source, seed=len(repr(source))).state_dict())
        torch.testing.assert_close(target.state_dict(), source.state_dict())
    state = bare.state_dict()
    key = next(key for key in reversed(state) if key.endswith("bias"))
    state[f"{key}ed"] = state.pop(key)
    assert tuple(wrapped.load_state_dict(state, strict=False)) == ([key], [f"{key}ed"])


def test_submodules_keep_their_names_and_the_mode_is_the_modules():
    module = nn.Sequential(collections.OrderedDict(body=small_cnn(), head=nn.Identity())).eval()
    wrapper = Invariant(module)
    assert not wrapper.training
    assert wrapper.body is module.body
    wrapper.head = nn.Linear(3, 7).double()
    assert module(pictures()).shape == wrapper(pictures()).shape == (2, 7)
    wrapper.angles = [0, 30]
    torch.testing.assert_close(wrapper(pictures()), plain(wrapper, module, pictures()))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Invariant(torch.sin), "must be a torch.nn.Module"),
        (lambda: Invariant(small_cnn(), reduce="sum"), "reduce must be"),
        (lambda: Invariant(small_cnn(), 0), "number of angles"),
        (lambda: Invariant(small_cnn(), [float("nan")]), "finite"),
        (lambda: Invariant(small_cnn(), fill="white"), "fill must be"),
        (lambda: Invariant(small_cnn(), memory_budget=0), "memory_budget must be at least 1"),
        (lambda: Invariant(small_cnn(), fill=[0, 1])(pictures()), "2 numbers.*3 channels"),
        (lambda: Invariant(small_cnn())(), "must be a tensor"),
        (lambda: Invariant(small_cnn())([pictures()]), "must be a tensor.*got list"),
        (lambda: Invariant(small_cnn())(pictures()[0]), r"\(N, C, H, W\)"),
        (lambda: Invariant(small_cnn())(pictures().byte()), "floating point"),
        (lambda: Invariant(small_cnn())(pictures(1, 3, 3, 3)), "pooling leaves no position.*4×4"),
        (lambda: Invariant(small_cnn().train())(pictures(1, 3, 3, 3)), "pooling leaves no position in a 3×3 image"),
        (lambda: Invariant(Apply(lambda x: x[::2]))(pictures()), r"batch of 16 views.*\(8, 3, 12, 12\)"),
        (lambda: Invariant(Apply(lambda x: x.sum()))(pictures()), "returned a scalar"),
        (lambda: Invariant(Apply(lambda x: x.numpy()))(pictures()), "returned ndarray"),
        (lambda: Equivariant(small_cnn())(pictures()), r"returns maps.*\(16, 3\).*Invariant"),
        (lambda: Equivariant(small_cnn(), memory_budget=1)(pictures()), r"returns maps.*\(16, 3\)"),
        (lambda: Equivariant(Apply(lambda x: x.permute(0, 2, 3, 1)))(pictures()), r"returns maps.*12, 12, 3\)"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_module_of_one_size_is_told_of_the_canvas():
    with pytest.raises(RuntimeError, match=r"(?s)cannot be multiplied.*8×12 images on a canvas of 12×12"):
        Invariant(ready(nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 12, 2))))(pictures(1, 3, 8, 12))


@pytest.mark.parametrize("build", [small_cnn, lambda: nn.BatchNorm2d(3)])
def test_a_functional_call_takes_the_keys_of_the_state_dict(build):
    wrapper, other = Invariant(ready(build())), Invariant(ready(build(), seed=1))
    before = wrapper(pictures())
    torch.testing.assert_close(torch.func.functional_call(wrapper, other.state_dict(), pictures()), other(pictures()))
    assert torch.equal(wrapper(pictures()), before)


@pytest.mark.parametrize(("images", "message"), [(pictures(1, 2, 8, 8), "3 channels"), (pictures().float(), "type")])
def test_images_that_do_not_suit_the_module_get_its_own_error(images, message):
    with pytest.raises(RuntimeError, match=message):
        Invariant(small_cnn())(images)
