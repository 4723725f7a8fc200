import copy
import itertools
import math
import pickle

import numpy as np
import pytest
import torch

from rotsym_ext.scattering import Frame, ImageScattering, Scattering, measure_stability, spline_frame, transform


def noise(*shape, device="cpu", dtype=torch.float64):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).to(device, dtype)


def convolve(signals, spectrum):
    dims = list(range(-spectrum.ndim, 0))
    return torch.fft.ifftn(torch.fft.fftn(signals, dim=dims) * spectrum.to(signals.device), dim=dims)


def by_definition(frame, signals, paths, nonlinearity=torch.abs):
    """Each path's propagated signal and its feature."""
    propagated = []
    for path in paths:
        current = signals
        for band in path:
            current = nonlinearity(convolve(current, frame.bands[band]))
        propagated.append(current)
    propagated = torch.stack(propagated, 2)
    return propagated, convolve(propagated, frame.lowpass)


def at_cell_centres(features, grid):
    for dim, cells in zip(range(-len(grid), 0), grid, strict=True):
        side = features.shape[dim]
        positions = (torch.arange(cells, dtype=torch.float64) + 0.5) * side / cells - 0.5
        waves = torch.exp(2j * torch.pi * torch.fft.fftfreq(side, dtype=torch.float64)[:, None] * positions)
        spectra = torch.fft.fft(features, dim=dim, norm="forward").movedim(dim, -1)
        features = (spectra @ waves.to(features.device)).real.movedim(-1, dim) * (side / cells) ** 0.5
    return features


def random_frame(shape):
    filters = torch.view_as_complex(noise(4, *shape, 2))
    return Frame(filters[0], filters[1:], normalize=True)


FRAMES = {
    "polar": lambda: spline_frame((12, 10), scales=2, orientations=2),
    "gabor": lambda: spline_frame((10, 9), scales=2, orientations=4),
    "polar odd": lambda: spline_frame((9, 11), 2, scales=1, orientations=3, tight=True),
    "uniform": lambda: spline_frame((8, 9), 1, layout="uniform"),
    "uniform 1-D": lambda: spline_frame(33),
    "octaves 1-D": lambda: spline_frame(32, 0, layout="polar"),
    "Haar": lambda: Frame.from_kernels(10, torch.tensor([0.5, 0.5]), [torch.tensor([0.5, -0.5])]),
    "complex": lambda: random_frame((6, 7)),
}


@pytest.mark.parametrize("name", FRAMES)
def test_all_paths_match_the_definition(name, device):
    frame = FRAMES[name]()
    signals = noise(2, 2, *frame.shape, device=device)
    network = Scattering(frame, paths="all").to(device)
    paths = [path for length in range(3) for path in itertools.product(range(len(frame.bands)), repeat=length)]
    propagated, features = by_definition(frame, signals, paths)
    assert network.paths == paths
    torch.testing.assert_close(network(signals), features if name == "complex" else features.real)

    squares = propagated.flatten(3).square().sum(3)
    energies = torch.stack([squares[..., [len(path) == m for path in paths]].sum(2).sqrt() for m in range(3)], 2)
    torch.testing.assert_close(network.layer_energies(signals), energies)
    torch.testing.assert_close(network.total_energy(signals), energies.sum(2))


@pytest.mark.parametrize("name", FRAMES)
def test_the_default_paths_keep_nearly_all_of_e2(name, device):
    frame = FRAMES[name]()
    signals = noise(1, 1, *frame.shape, device=device).cumsum(-1)
    ratio = Scattering(frame)(signals).norm() / Scattering(frame, paths="all")(signals).norm()
    assert 0.95 < ratio < 1.002


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((32, 32), {}),
        ((45, 45), {}),
        ((45, 45), {"wavelet": "sector"}),
        ((32, 32), {"scales": 2, "tight": True}),
        ((31, 47), {"scales": 2}),
        ((32, 32), {"scales": 4}),
        ((36, 32), {"layout": "uniform", "scales": 3, "degree": 1}),
        ((200,), {"scales": 4}),
        ((201,), {"layout": "polar"}),
    ],
)
def test_subsampled_features_are_close_to_the_exact_ones(shape, options, device):
    frame = spline_frame(shape, **options)
    signals = noise(1, 1, *shape, device=device)
    network = Scattering(frame)
    lengths = torch.tensor([len(path) for path in network.paths], device=device)
    copies = [math.prod(1 + (frame.mirrors[band] != band) for band in path) for path in network.paths]
    exact = at_cell_centres(by_definition(frame, signals, network.paths)[1], network.grid)
    exact *= signals.new_tensor(copies).sqrt().view(-1, *[1] * len(shape))
    assert math.prod(network.grid) < math.prod(shape) / 3
    torch.testing.assert_close(Scattering(frame, oversampling=math.inf)(signals), exact, atol=1e-6, rtol=0)
    gap = network(signals) - exact
    for layer, tolerance in enumerate([1e-6, 0.015, 0.05]):
        assert gap[:, :, lengths == layer].norm() < tolerance * exact[:, :, lengths == layer].norm()


def test_the_default_output_has_a_path_for_each_coarser_scale():
    network = Scattering(spline_frame((64, 32), scales=3), depth=5)
    assert network(noise(2, 3, 64, 32)).shape == (2, 3, 1 + 3 * 8 + 3 * 8**2 + 8**3, 8, 4)
    assert network.paths == sorted(network.paths, key=lambda path: (len(path), path))


@pytest.mark.parametrize("shape", [(32, 32), (27, 40)])
def test_a_quarter_turn_only_permutes_the_default_features(shape, device):
    images = noise(2, *shape, device=device)
    network = Scattering(spline_frame(shape))
    places = [network.paths.index(tuple(band ^ 4 for band in path)) for path in network.paths]
    turned = Scattering(spline_frame(shape[::-1]))(images.rot90(1, (1, 2)))
    torch.testing.assert_close(turned, network(images).rot90(1, (2, 3))[:, places], atol=1e-6, rtol=0)


def test_sectors_give_the_first_releases_features():
    image = torch.arange(32 * 32, dtype=torch.float64).square().sin().view(32, 32)
    features = Scattering(spline_frame((32, 32), wavelet="sector"))(image)
    assert features[[1, 12, 20, 100, 216], 1, 2].tolist() == pytest.approx(
        [1.0930422, 0.34403122, 0.13525147, 0.021560878, 0.0074295728], rel=1e-6
    )


def test_a_tight_frame_conserves_energy(device):
    frame = spline_frame((12, 12), scales=2, orientations=2, tight=True)
    signals = noise(1, 1, 12, 12, device=device)
    remaining = Scattering(frame, 3, "all").layer_energies(signals)[0, 0, 3]
    torch.testing.assert_close(Scattering(frame, 2, "all")(signals).norm().hypot(remaining), signals.norm())


@pytest.mark.parametrize(
    ("nonlinearity", "function"),
    [
        ("relu", lambda z: z.real.relu()),
        ("tanh", lambda z: z.abs().tanh()),
        ("log", lambda z: (1 + z.abs()).log()),
        (lambda z: z.imag.relu(),) * 2,
    ],
)
def test_other_nonlinearities(nonlinearity, function, device):
    frame = FRAMES["polar"]()
    signals = 5 * noise(1, 2, *frame.shape, device=device)
    network = Scattering(frame, paths="all", nonlinearity=nonlinearity)
    torch.testing.assert_close(network(signals), by_definition(frame, signals, network.paths, function)[1].real)


@pytest.mark.parametrize(("pooling", "gain"), [("average", 1), ("max", 1 / 3)])
def test_pooling(pooling, gain, device):
    window = torch.nn.AvgPool2d(3, 1) if pooling == "average" else torch.nn.MaxPool2d(3, 1)
    frame = FRAMES["polar"]()
    signals = noise(1, 2, *frame.shape, device=device)
    network = Scattering(frame, paths="all", pooling=pooling)
    _, expected = by_definition(
        frame, signals, network.paths, lambda z: gain * window(torch.nn.functional.pad(z.abs(), [1] * 4, "circular"))
    )
    torch.testing.assert_close(network(signals), expected.real)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("options", [{}, {"paths": "all"}, {"nonlinearity": "tanh", "pooling": "average"}])
def test_derivatives(options, device):
    network = Scattering(spline_frame((8, 9), orientations=2), **options)
    signals = noise(1, 1, 8, 9, device=device).requires_grad_()
    checks = {"fast_mode": True, "nondet_tol": 1e-12}
    assert torch.autograd.gradcheck(network, signals, check_forward_ad=True, **checks)
    assert torch.autograd.gradgradcheck(network, signals, **checks)
    assert torch.autograd.gradcheck(network.layer_energies, signals, **checks)


def test_per_sample_gradients(device):
    network = Scattering(spline_frame((8, 8), orientations=2))
    signals = noise(3, 1, 8, 8, device=device).requires_grad_()
    each = torch.func.vmap(torch.func.grad(lambda signal: network(signal[None]).sum()))(signals)
    torch.testing.assert_close(each, torch.autograd.grad(network(signals).sum(), signals)[0])


@pytest.mark.parametrize("value", [0.0, 3.0])
def test_a_constant_signal_has_a_finite_gradient(value, device):
    network = Scattering(spline_frame((16, 16)))
    signals = torch.full((1, 1, 16, 16), value, device=device, requires_grad=True)
    (network(signals).sum() + network.total_energy(signals).sum()).backward()
    assert signals.grad.isfinite().all()


@pytest.mark.parametrize("factor", [1e-30, 1e30])
def test_any_unit_gives_the_same_features(factor, device):
    network = Scattering(spline_frame((16, 16)))
    signals = noise(1, 1, 16, 16, device=device, dtype=torch.float32)
    torch.testing.assert_close(network(signals * factor) / factor, network(signals))


def test_chunks_do_not_change_the_result(monkeypatch, device):
    network = Scattering(spline_frame((16, 16), orientations=2), depth=3)
    signals = noise(3, 2, 16, 16, device=device).requires_grad_()
    whole = network(signals)
    monkeypatch.setattr(transform, "CPU_CHUNK", 1)
    monkeypatch.setattr(transform, "GPU_CHUNK", 1)
    torch.testing.assert_close(network(signals.detach()), whole)
    torch.testing.assert_close(torch.func.vmap(network)(signals.detach()[None])[0], whole)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), signals) for each in (network(signals), whole)))


def test_batches_views_precisions_and_copies(device):
    network = Scattering(spline_frame((12, 9))).to(device, torch.float32)
    signals = noise(2, 3, 9, 12, device=device, dtype=torch.float32).mT
    expected = network(signals.contiguous())
    assert expected.dtype == torch.float32
    assert network(signals[:0]).shape == (0, *expected.shape[1:])
    assert not network.state_dict()
    for twin in (network, copy.deepcopy(network), pickle.loads(pickle.dumps(network))):
        torch.testing.assert_close(twin(signals), expected)
    torch.testing.assert_close(network(signals.half()), network(signals.half().float()))
    with torch.autocast(signals.device.type, torch.bfloat16):
        torch.testing.assert_close(network(signals), expected)


@pytest.mark.parametrize("leading", [(), (0,), (8,), (2, 1, 3)])
@pytest.mark.parametrize("shape", [(8,), (8, 8)])
def test_any_leading_dimensions_are_kept(shape, leading, device):
    network = Scattering(spline_frame(shape)).to(device)
    functions = [network, network.layer_energies, network.total_energy]
    if len(shape) == 2:
        pooled = ImageScattering(shape).to(device)
        functions += [pooled, pooled.scatter]
    signals = noise(*leading, *shape, device=device)
    for function in functions:
        expected = function(signals.reshape(-1, 1, *shape))
        expected = expected.reshape(leading + expected.shape[2:])
        torch.testing.assert_close(function(signals), expected)
        array = function(signals.cpu().numpy())
        assert isinstance(array, np.ndarray | np.floating)
        torch.testing.assert_close(torch.tensor(array), expected.cpu())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("given", "returned"), [("u1", "f4"), ("?", "f4"), ("f2", "f4"), (">f4", "f4"), ("i8", "f8")])
def test_any_array_of_real_numbers_is_read(given, returned):
    network = Scattering(spline_frame((8, 9)))
    images = np.random.default_rng(0).integers(4, size=(2, 8, 9)).astype(given)[:, ::-1]
    images.flags.writeable = False
    features = network(images)
    assert features.dtype == returned
    np.testing.assert_allclose(features, network(torch.tensor(images.astype(float))), atol=1e-5)


@pytest.mark.parametrize("shape", [(8,), (8, 8)])
def test_stability_needs_no_channel_axis(shape):
    network, signals, tau = Scattering(spline_frame(shape)), noise(3, *shape), noise(len(shape), *shape) / 20
    torch.testing.assert_close(*(measure_stability(network, each, tau) for each in (signals, signals[:, None])))


def test_nan_stays_in_its_own_signal(device):
    signals = noise(2, 1, 8, 8, device=device)
    signals[0, 0, 3, 3] = torch.nan
    features = Scattering(spline_frame((8, 8)))(signals)
    assert features[0].isnan().all()
    assert features[1].isfinite().all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"depth": 4, "paths": "all"}, "too many paths: 5,421,361"),
        ({"depth": 100, "paths": "all"}, "too many paths"),
        ({"depth": -1}, "depth"),
        ({"paths": "some"}, "paths must"),
        ({"nonlinearity": "gelu"}, "nonlinearity"),
        ({"pooling": "min"}, "pooling"),
        ({"pooling": "max", "pool_size": 17}, "pool_size"),
        ({"oversampling": math.nan}, "oversampling"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        Scattering(spline_frame((16, 16)), **options)


def test_bad_signals_are_refused():
    network = Scattering(spline_frame((8, 8)))
    for shape in [(), (8,), (1, 64), (8, 8, 3), (1, 8, 8, 3)]:
        for signals in (torch.zeros(shape), np.zeros(shape)):
            with pytest.raises(ValueError, match=r"\(\.\.\., 8, 8\), got"):
                network(signals)
    for signals in (np.zeros((8, 8), complex), np.full((8, 8), "1"), [[0.0] * 8] * 8):
        with pytest.raises(TypeError, match="real"):
            network(signals)
    for dtype in (torch.uint8, torch.complex64):
        with pytest.raises(TypeError, match=str(dtype)):
            network(torch.zeros(1, 1, 8, 8, dtype=dtype))


@pytest.mark.parametrize("shape", [(side, side) for side in range(27, 41)] + [(6, 8), (31, 47)])
def test_pooled_features_ignore_quarter_turns(shape, device):
    images = noise(1, 2, *shape, device=device)
    turned = ImageScattering(shape[::-1])(images.rot90(1, (2, 3)))
    torch.testing.assert_close(turned, ImageScattering(shape)(images), atol=1e-6, rtol=0)


@pytest.mark.parametrize("invariant", [True, False])
def test_only_flip_makes_mirror_images_alike(invariant, device):
    images = noise(1, 1, 20, 23, device=device)
    for flip in (True, False):
        network = ImageScattering((20, 23), scales=3, depth=3, flip=flip, invariant=invariant)
        assert torch.allclose(network(images.flip(-1)), network(images), atol=1e-6) == flip


def test_pooled_features_hardly_move_with_any_turn(device):
    def blobs(degrees, seed):
        spots = torch.view_as_complex(noise(2, 6, 2)[seed]) * 4 * torch.tensor(1j * math.radians(degrees)).exp()
        pixels = torch.arange(32.0) - 15.5
        distances = (pixels + 1j * pixels[:, None] - spots[:, None, None]).abs()
        return 5 * torch.exp(-(distances**2) / 3).sum(0)[None, None].to(device)

    network = ImageScattering((32, 32))
    other = (network(blobs(0, 1)) - network(blobs(0, 0))).norm()
    for degrees in (10, 45, 77):
        assert (network(blobs(degrees, 0)) - network(blobs(0, 0))).norm() < 0.15 * other
