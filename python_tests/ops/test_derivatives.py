"""Autograd in all its forms: every derivative is there, and equals the reference's."""

import pytest
import torch
from op_cases import Case
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from rotsym_ext.ops import Maxima, library


class AllScores(Case):
    def fused(self, *inputs):
        return Maxima(self.fused_maps(*inputs), None)

    def plain(self, *inputs):
        return Maxima(self.score_maps(inputs), None)


LEAKY = {"slopes": (0.1, 1), "interpolation": "bilinear"}
CASES = [
    Case((2, 2, 4, 5), (2, 2), (3, 2), 2, {"angles": 3, "bound": 1}),
    Case((2, 1, 5, 5), (2, 2), (3, 3), 1, {"angles": 2, "groups": 2, "strides": (2, 1), "per_view": True}),
    Case((2, 2, 5, 6), (2, 2), (3, 3), 1, {"angles": 3, "fill": "reflect", "pools": ("max", None), **LEAKY}),
    AllScores((2, 2, 4, 4), (2, 2), (3, 2), 2, {"angles": 3, "fill": [1.0, 2.0], "pools": (None, "avg"), **LEAKY}),
]
cases = pytest.mark.parametrize("case", CASES, ids=["global", "per view", "pooled", "dense"])


def both(case):
    """The fused op and the reference, made non-linear so that second derivatives are not zero."""
    return [lambda *inputs, op=op: op(*inputs).values.sin() for op in (case.fused, case.plain)]


def trainable(case, device):
    return [x.requires_grad_() for x in case.inputs(torch.float64, device)]


@cases
def test_against_finite_differences(device, case):
    function, inputs = both(case)[0], trainable(case, device)
    options = {"fast_mode": True, "nondet_tol": 1e-12 if device.type == "cuda" else 0}
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True, **options)


@cases
def test_a_gradient_penalty(device, case):
    def penalty_gradients(function):
        inputs = trainable(case, device)
        (slope,) = torch.autograd.grad(function(*inputs).sum(), inputs[0], create_graph=True)
        return torch.autograd.grad(slope.square().sum(), inputs)

    assert_close(*map(penalty_gradients, both(case)))


def test_forward_mode_on_one_input_without_reverse_mode(device):
    def tangent(function):
        images, *parameters = CASES[0].inputs(device=device)
        with torch.no_grad(), forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(images, images.cos()), *parameters)).tangent

    assert_close(*map(tangent, both(CASES[0])))


def test_a_tangent_that_reaches_the_registered_op_is_not_dropped():
    images, *parameters = CASES[0].inputs()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        library.FUSED([forward_ad.make_dual(images, images), *parameters], [0.0], False, True, 0.0, 0, [1, 1], 1, False)


def loss_of(function):
    return lambda *inputs: function(*inputs).sum()


def twice(tensor, dim=0):
    return torch.stack([tensor, tensor.flip(0)], dim)


TRANSFORMS = {
    "grad": lambda f, x: torch.func.grad(loss_of(f), tuple(range(len(x))))(*x),
    "jvp": lambda f, x: torch.func.jvp(f, tuple(x), tuple(one.cos() for one in x)),
    "jacrev": lambda f, x: torch.func.jacrev(f, (0, 1))(*x),
    "jacfwd": lambda f, x: torch.func.jacfwd(f, 2)(*x),
    "jacfwd twice": lambda f, x: torch.func.jacfwd(torch.func.jacfwd(f, 3), 5)(*x),
    "jacrev twice": lambda f, x: torch.func.jacrev(torch.func.jacrev(loss_of(f), 3), 5)(*x),
    "hessian": lambda f, x: torch.func.hessian(loss_of(f), 1)(*x),
    "vmap over images": lambda f, x: torch.vmap(lambda images: f(images, *x[1:]), 2)(twice(x[0], 2)),
    "vmap over models": lambda f, x: torch.vmap(lambda *p: f(x[0], *p))(*map(twice, x[1:])),
    "gradient of vmap": lambda f, x: torch.func.grad(
        lambda w: torch.vmap(lambda i: f(i, w, *x[2:]))(twice(x[0])).sum()
    )(x[1]),
    "per-sample gradients": lambda f, x: torch.vmap(
        lambda image: torch.func.grad(lambda p: f(image[None], *p).sum())(x[1:])
    )(x[0]),
}


@cases
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_function_transforms(device, case, transform):
    assert_close(*(transform(function, case.inputs(torch.float64, device)) for function in both(case)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(device, reentrant):
    fused, plain = both(CASES[0])
    inputs = trainable(CASES[0], device)
    checkpoint(fused, *inputs, use_reentrant=reentrant).sum().backward()
    assert_close(tuple(x.grad for x in inputs), torch.autograd.grad(plain(*inputs).sum(), inputs))


def test_changing_a_saved_input_is_an_error(device):
    inputs = trainable(CASES[0], device)
    values = CASES[0].fused(*inputs).values
    with torch.no_grad():
        inputs[1] += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        values.sum().backward()


def test_opcheck(device):
    inputs = trainable(CASES[0], device)
    views = ([0.0, 50.0], True, True, 0.5)
    options = (*views, 1, [1, 1], 1, False)
    values, indices = library.FUSED(inputs, *options)
    turned = library.ROTATE(inputs[0], *views).detach().requires_grad_()
    detached, needed = [x.detach() for x in inputs], [True, False] * 3
    wider = (*views, 0, [1, 1], 1, False, True, False, [0.5, 1.0], [0.1, 0.0], [0, 1])
    calls = {
        library.MAPS: (inputs, *wider),
        library.MAPS_BACKWARD: (library.MAPS(detached, *wider), detached, needed, *wider),
        library.ROTATE: (inputs[0], *views),
        library.ROTATE_BACKWARD: (turned, 4, 5, *views),
        library.FUSED: (inputs, *options),
        library.FUSED_BACKWARD: (values.detach(), indices, detached, needed, *options),
    }
    for op, arguments in calls.items():
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}
