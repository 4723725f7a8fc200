import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rotsym_ext import scattering as sc

quick = settings(max_examples=50)
seeds = st.integers(0, 2**31)
shapes = st.lists(st.integers(8, 20), min_size=1, max_size=2).map(tuple)


def noise(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


@st.composite
def networks(draw):
    shape = draw(shapes)
    if draw(st.integers(0, 3)):
        frame = sc.spline_frame(
            shape,
            draw(st.integers(0, 4)),
            layout=draw(st.sampled_from(["polar", "uniform"])),
            scales=draw(st.integers(1, 2)),
            orientations=draw(st.integers(1, 5)),
            tight=draw(st.booleans()),
        )
    else:
        filters = torch.view_as_complex(noise(4, *shape, 2, seed=draw(seeds)))
        filters /= filters.abs().square().sum(0).sqrt()
        frame = sc.Frame(filters[0], filters[1:])
    return sc.Scattering(
        frame,
        draw(st.integers(0, 3 if len(frame.bands) < 9 else 2)),
        draw(st.sampled_from(["energy", "all"])),
        draw(st.booleans()),
        nonlinearity=draw(st.sampled_from(["modulus", "modulus", "tanh", "log", "relu"])),
        pooling=draw(st.sampled_from([None, None, "average", "max"])),
    )


def signals_on(shape, seed):
    """White noise, a smooth signal and a single spike."""
    spike = torch.zeros(1, *shape, dtype=torch.float64)
    spike.view(-1)[seed % spike.numel()] = 1
    smooth = sc.random_field(shape, 0.1, seed=seed, dtype=torch.float64)[:1]
    return torch.stack([noise(1, *shape, seed=seed), smooth, spike])


def steep_field(shape, slope, smoothness, seed):
    field = sc.random_field(shape, 0.1, smoothness=smoothness, seed=seed, dtype=torch.float64)
    return field * slope / sc.jacobian_norm(field)


@quick
@given(networks(), seeds, st.sampled_from([1e-3, 1.0, 100.0]))
def test_scattering_is_lipschitz(network, seed, step):
    first = signals_on(network.shape, seed)
    change = step * signals_on(network.shape, seed + 1)
    distance = (network(first + change) - network(first)).flatten(1).norm(dim=1)
    assert (distance <= change.flatten(1).norm(dim=1) * (1 + 1e-9)).all()


@quick
@given(networks(), seeds, st.floats(0.001, 0.5), st.floats(0.5, 4))
def test_the_theorems_hold(network, seed, slope, smoothness):
    signals, tau = signals_on(network.shape, seed), steep_field(network.shape, slope, smoothness, seed)
    figures = torch.stack(sc.measure_stability(network, signals, tau))
    assert (figures[:-1] <= figures[1:] * (1 + 1e-9)).all()
    assert (sc.deform(signals, tau).flatten(1).norm(dim=1) <= 2 ** len(tau) * signals.flatten(1).norm(dim=1)).all()


@settings(quick, max_examples=20)
@given(networks(), seeds)
def test_the_distance_falls_to_zero_with_the_deformation(network, seed):
    signals, tau = signals_on(network.shape, seed), steep_field(network.shape, 0.1, 3, seed)
    tau /= max(1, 10 * sc.sup_norm(tau))
    large, small, none = (sc.measure_stability(network, signals, tau * size).distance for size in (1, 1e-3, 0))
    assert (small <= 0.01 * large + 1e-12).all()
    assert (none < 1e-12).all()


def test_the_bound_on_the_norm_needs_a_jacobian_below_one_half_in_two_dimensions():
    # With every entry 1/2, I - D tau is singular: half of the image reads from one line.
    side = 128
    diagonal = (torch.arange(side)[:, None] + torch.arange(side)) % side
    tau = (torch.minimum(diagonal, side - diagonal) / 2).expand(2, -1, -1)
    line = (diagonal == 0).float()
    assert sc.jacobian_norm(tau) == 0.5
    assert sc.deform(line, tau).norm() > 4 * line.norm()
    assert sc.deform(line, tau * 15 / 16).norm() <= 4.01 * line.norm()


@pytest.mark.parametrize(("shape", "cycles"), [((32,), (3,)), ((33,), (16,)), ((24, 31), (2, -5)), ((9, 16), (4, 7))])
def test_a_wave_is_read_at_the_displaced_positions(shape, cycles, device):
    pixels = torch.stack(torch.meshgrid(*map(torch.arange, shape), indexing="ij")).to(device, torch.float64)
    frequency = pixels.new_tensor([2 * math.pi * k / side for k, side in zip(cycles, shape, strict=True)])

    def wave(positions):
        return torch.cos(torch.tensordot(frequency, positions, 1) + 0.3)

    tau = 40 * noise(*pixels.shape).to(device)
    tolerance = 1e-3 if frequency.abs().max() > math.pi / 2 else 1e-6
    torch.testing.assert_close(sc.deform(wave(pixels), tau), wave(pixels - tau), atol=tolerance, rtol=0)
    signal = wave(pixels)[None, None]
    assert sc.bandwidth(signal.float()).item() == pytest.approx(frequency.norm().item())
    assert sc.gradient_norm(signal).item() == pytest.approx((frequency.norm() * signal.norm()).item())


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_a_whole_shift_is_a_roll(dtype, device):
    signals = noise(2, 3, 8, 11).to(device, dtype)
    tau = torch.tensor([2.0, -3.0])[:, None, None].expand(2, 8, 11)
    torch.testing.assert_close(sc.deform(signals, tau), signals.roll((2, -3), (2, 3)))
    assert sc.deform(signals[:0], tau).shape == (0, 3, 8, 11)


def test_deform_is_differentiable_in_both_arguments(device):
    arguments = [noise(2, 5, 6, seed=seed).to(device).requires_grad_() for seed in (0, 1)]
    assert torch.autograd.gradcheck(sc.deform, arguments, fast_mode=True, nondet_tol=1e-12)


def test_norms_of_a_field():
    tau = torch.zeros(2, 4, 4)
    tau[:, 3, 3] = torch.tensor([3.0, -4.0])
    assert (sc.sup_norm(tau), sc.jacobian_norm(tau)) == (5, 4)


@quick
@given(shapes, seeds, st.floats(0, 0.25))
def test_random_fields_have_their_size_and_follow_their_seed(shape, seed, size):
    tau = sc.random_field(shape, size, seed=seed)
    assert sc.sup_norm(tau) == pytest.approx(size)
    assert sc.jacobian_norm(tau) <= 0.5
    assert torch.equal(tau, sc.random_field(shape, size, seed=seed))
    assert not torch.equal(sc.random_field(shape, 0.1, seed=seed), sc.random_field(shape, 0.1, seed=seed + 1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sc.random_field((16, 16), 50), "can be at most"),
        (lambda: sc.random_field((16, 16), -1), "at least 0"),
        (lambda: sc.deform(noise(8, 8), noise(8, 8, 2)), r"\(2, rows, columns\)"),
        (lambda: sc.deform(noise(8, 9), noise(2, 8, 8)), r"\(\.\.\., 8, 8\), got \(8, 9\)"),
        (lambda: sc.deform(noise(8), noise(1, 8) * math.inf), "infinite"),
        (lambda: sc.measure_stability(torch.abs, noise(1, 1, 8), torch.arange(8.0)[None]), "one is 7"),
    ],
)
def test_bad_fields_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
