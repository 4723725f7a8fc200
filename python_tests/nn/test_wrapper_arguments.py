"""A further argument is shared, repeated or rotated by what it is, never by a coincidence of sizes."""

import pytest
import torch
from torch import nn
from wrapper_cases import UNet, loss_of, pictures, ready

from rotsym_ext.nn import Equivariant, Invariant

BOTH_BUDGETS = pytest.mark.parametrize("budget", [None, 1])


class Conditional(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 2, 3, padding=1), nn.Conv2d(2, 2, 1))

    def forward(self, x, gains, mask=None, *, offsets=None, power=1):
        y = self.stem(x).relu() * gains[:, :, None, None] ** power
        return y if mask is None else y * mask + offsets["by channel"]


class With(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, other):
        return self.function(x, other)


def corner(x):
    return x[:, :, 0, 1]


def over_quarter_turns(module, images, other):
    return sum(module(images.rot90(k, (2, 3)), other) for k in range(4)) / 4


@BOTH_BUDGETS
@pytest.mark.parametrize(("count", "masks"), [(1, 1), (2, 2), (3, 3), (3, 1)])
def test_further_arguments_follow_their_images(budget, count, masks):
    module, images = ready(Conditional()), pictures(count, 3, 8, 8)
    gains, offsets, mask = pictures(count, 2, grad=True), pictures(2, 1, 1, grad=True), images[:masks, :1] > 0.5
    keywords = {"offsets": {"by channel": offsets}, "power": 2}
    wrapper = Equivariant(module, 4, memory_budget=budget)
    views = [module(images.rot90(k, (2, 3)), gains, mask.rot90(k, (2, 3)), **keywords) for k in range(4)]
    expected = sum(view.rot90(-k, (2, 3)) for k, view in enumerate(views)) / 4
    for found in (wrapper(images, gains, mask, **keywords), wrapper(gains=gains, x=images, mask=mask, **keywords)):
        torch.testing.assert_close(found, expected)
        grads = [torch.autograd.grad(loss_of(y), [gains, offsets], retain_graph=True) for y in (found, expected)]
        torch.testing.assert_close(*grads)
    assert "fused: stem.0, stem.1, relu" in repr(wrapper)


SHARED = {
    "prototypes": (lambda x, table: corner(x) @ table.T, (3, 3)),
    "a sum over rows": (lambda x, table: (corner(x) @ table.T).logsumexp(1), (3, 3)),
    "channel weights": (lambda x, weights: corner(x) * weights, (3,)),
    "filters": (lambda x, weight: corner(torch.conv2d(x, weight)), (3, 3, 2, 2)),
}
FOR_EACH_IMAGE = {
    "broadcast": lambda x, rows: corner(x) * rows,
    "joined": lambda x, rows: torch.cat([corner(x), rows], 1),
    "indexed": lambda x, rows: torch.stack([x[i, :, 0, 1] * rows[i] for i in range(len(x))]),
    "zipped": lambda x, rows: torch.stack([a * b for a, b in zip(corner(x), rows, strict=False)]),
    "cut to length": lambda x, rows: corner(x) * rows[: len(x)],
}


@BOTH_BUDGETS
@pytest.mark.parametrize(("function", "shape"), SHARED.values(), ids=SHARED)
def test_a_shared_tensor_is_shared_at_every_batch_size(function, shape, budget):
    wrapper, table = Invariant(With(function), 4, memory_budget=budget), pictures(*shape)
    for count in (1, 2, 3, 4):
        images = pictures(count, 3, 5, 5)
        torch.testing.assert_close(wrapper(images, table), over_quarter_turns(wrapper.module, images, table))


@pytest.mark.parametrize("kind", [torch.clone, nn.Parameter])
@pytest.mark.parametrize("function", FOR_EACH_IMAGE.values(), ids=FOR_EACH_IMAGE)
def test_rows_stay_with_their_images(function, kind):
    wrapper = Invariant(With(function), 4)
    for count in (1, 2, 3, 5):
        images, rows = pictures(count, 3, 5, 5), kind(pictures(count, 3))
        torch.testing.assert_close(wrapper(images, rows), over_quarter_turns(wrapper.module, images, rows))


def test_a_row_for_each_image_beside_a_padded_canvas():
    network, images = ready(UNet(4)), pictures(2, 3, 16, 16)
    wrapper = Equivariant(With(lambda x, gains: network(x) * gains[:, None, None, None]), 4, expand=True)
    maps = wrapper(images, torch.tensor([1.0, 0.0]))
    torch.testing.assert_close(maps[0], Equivariant(network, 4, expand=True)(images)[0])
    assert not maps[1].any()


@pytest.mark.parametrize(
    ("function", "shape", "role"),
    [
        (lambda x, mask: x * mask[:, None], (2, 6, 6), "rotate"),
        (lambda x, coarse: x * nn.functional.interpolate(coarse, scale_factor=2), (2, 1, 3, 3), "rotate"),
        (lambda x, tokens: x * tokens[:, 0, 1, None, None, None], (2, 6, 6), "repeat"),
        (lambda x, matrix: x * matrix[0, 1], (6, 6), "share"),
        (lambda x, templates: x * templates[1, 0, 0, 1], (2, 3, 6, 6), "share"),
    ],
)
def test_what_may_or_may_not_be_a_map_must_be_declared(function, shape, role):
    module, images, other = With(function), pictures(2, 3, 6, 6), pictures(*shape)
    with pytest.raises(ValueError, match=r"'other' has the shape.*a map that turns.*arguments=\{'other': "):
        Equivariant(module, 4)(images, other)
    wrapper = Equivariant(module, 4, arguments={"other": role})
    for found in (wrapper(images, other), wrapper(images, other=other)):
        torch.testing.assert_close(found, module(images, other))


def test_without_a_trial_rows_must_be_declared():
    torch.compiler.reset()
    module, images, rows = With(FOR_EACH_IMAGE["broadcast"]), pictures(), pictures(2, 3)
    with pytest.raises(ValueError, match="cannot tell whether it has a row for each image"):
        Invariant(module)(images.to("meta"), rows.to("meta"))
    compiled = torch.compile(Invariant(module, 4, arguments={"other": "repeat"}), fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(images, rows), over_quarter_turns(module, images, rows))
    assert Invariant(module)(images[:0], rows[:0]).shape == (0, 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"other": "turn"}, 'a dict from names to "share"'),
        (["other"], 'a dict from names to "share"'),
        ({"mask": "rotate"}, r"names 'mask', but .* are \['other'\]"),
        ({"other": "repeat"}, r"batch size, 2; got the shape \(5, 3\)"),
    ],
)
def test_a_wrong_declaration_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        Invariant(With(torch.mul), arguments=arguments)(pictures(), pictures(5, 3))
