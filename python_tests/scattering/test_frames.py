import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.interpolate import BSpline

from rotsym_ext.scattering import Frame, largest_scale, spline_frame

shapes = st.lists(st.integers(4, 24), min_size=1, max_size=2).map(tuple)


@settings(max_examples=60)
@given(shapes, st.integers(0, 7), st.sampled_from(["polar", "uniform"]), st.integers(1, 9), st.integers(1, 3))
def test_spline_frames_are_admissible_partitions_of_unity(shape, degree, layout, orientations, scales):
    options = {"layout": layout, "orientations": orientations, "scales": min(scales, largest_scale(shape))}
    frame = spline_frame(shape, degree, **options)
    filters = torch.cat([frame.lowpass[None], frame.bands])
    power = filters.square().sum(0)
    torch.testing.assert_close(filters.sum(0), torch.ones_like(power))
    assert frame.bounds == pytest.approx((power.min().item(), power.max().item()))
    assert 0 < frame.bounds[0] <= frame.bounds[1] <= 1 + 1e-12
    assert spline_frame(shape, degree, tight=True, **options).bounds == pytest.approx((1, 1))


@settings(max_examples=25)
@given(st.integers(4, 40), st.integers(4, 40), st.integers(2, 9), st.integers(4, 12), st.integers(1, 4))
def test_gabor_frames_are_admissible_and_leave_no_gap(rows, columns, degree, orientations, scales):
    options = {"orientations": orientations, "scales": min(scales, largest_scale((rows, columns)))}
    frame = spline_frame((rows, columns), degree, wavelet="gabor", **options)
    torch.testing.assert_close(frame.lowpass + frame.bands.sum(0), torch.ones_like(frame.lowpass))
    assert 1 / (2 * orientations + 1) < frame.bounds[0] <= frame.bounds[1] <= 1 + 1e-12
    assert (frame.bands[:, 0, 0] == 0).all()


def test_below_the_finest_octave_the_default_bands_are_more_compact_than_sectors():
    def mean_reach(frame):
        kernels = torch.fft.fftshift(torch.fft.ifft2(frame.bands[16:]), dim=(1, 2)).abs()
        offsets = torch.arange(65.0) - 32
        return (kernels * torch.hypot(offsets, offsets[:, None])).sum((1, 2)) / kernels.sum((1, 2))

    gabor, sector = spline_frame((65, 65), scales=2), spline_frame((65, 65), scales=2, wavelet="sector")
    assert (mean_reach(gabor) < 0.8 * mean_reach(sector)).all()


@pytest.mark.parametrize("degree", [1, 2, 3, 6])
def test_uniform_bands_are_the_shifted_b_spline(degree):
    spline = BSpline.basis_element(np.arange(degree + 2) - (degree + 1) / 2, extrapolate=False)
    frame = spline_frame(128, degree, scales=4)
    for shift in (0, 1, 2):
        actual = frame.bands[shift - 1] if shift else frame.lowpass
        np.testing.assert_allclose(actual, np.nan_to_num(spline(np.fft.fftfreq(128) * 16 - shift)), atol=1e-12)


def test_the_box_is_one_half_on_its_edges():
    assert spline_frame(16, 0, scales=2).lowpass[:4].tolist() == [1, 1, 0.5, 0]


def test_cubic_bounds_are_those_of_the_spline():
    assert spline_frame(64).bounds == pytest.approx((2 * (23**2 + 1) / 48**2, 1 / 2))


@pytest.mark.parametrize("side", [16, 17])
@pytest.mark.parametrize(("degree", "wavelet"), [(0, "sector"), (3, "sector"), (2, "gabor"), (3, "gabor")])
def test_a_quarter_turn_shifts_the_orientation_index(side, degree, wavelet):
    frame = spline_frame((side, side), degree, scales=2, orientations=4, wavelet=wavelet)
    image = torch.randn(side, side, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    before, after = (
        torch.fft.ifft2(torch.fft.fft2(x) * frame.bands).unflatten(0, (2, 8)) for x in (image, image.rot90())
    )
    torch.testing.assert_close(after, before.rot90(1, (2, 3)).roll(2, 1))
    assert frame.mirrors == tuple(band ^ 4 for band in range(16))


@pytest.mark.parametrize("wavelet", ["gabor", "sector"])
def test_a_wave_excites_the_band_of_its_direction_and_octave(wavelet):
    bands = spline_frame((128, 128), wavelet=wavelet).bands
    for scale, cycles in enumerate([44, 18, 8]):
        for direction in range(16):
            wave = cycles * np.exp(1j * np.pi * direction / 8)
            assert bands[:, -round(wave.imag), round(wave.real)].argmax() == 16 * scale + direction


def test_kernels_are_convolved():
    frame = Frame.from_kernels(8, torch.tensor([0.5, 0.5]), [torch.tensor([0.5, -0.5])])
    signal = torch.arange(8.0, dtype=torch.float64) ** 2
    response = torch.fft.ifft(torch.fft.fft(signal) * frame.bands[0]).real
    torch.testing.assert_close(response, (signal.roll(-1) - signal) / 2)
    assert frame.bounds == pytest.approx((1, 1))


def test_an_inadmissible_frame_is_refused_with_its_bound_or_normalised():
    lowpass, bands = torch.ones(8), torch.full((3, 8), 0.5)
    with pytest.raises(ValueError, match=r"not admissible: B = 1\.75"):
        Frame(lowpass, bands)
    assert Frame(lowpass, bands, normalize=True).lowpass[0] == pytest.approx(1.75**-0.5)


def test_bands_of_one_sign_are_no_frame():
    frame = spline_frame(32, 1)
    with pytest.raises(ValueError, match=r"A = 0.*both signs"):
        Frame(frame.lowpass, frame.bands[:4])


@pytest.mark.parametrize("shape", [(32, 32), (45, 45), (31, 47), (100,)])
@pytest.mark.parametrize("layout", ["polar", "uniform"])
def test_a_scale_as_large_as_the_grid_names_the_largest(shape, layout):
    largest = largest_scale(shape)
    assert spline_frame(shape, layout=layout, scales=largest).bands.flatten(1).amax(1).min() > 0
    for scales in (largest + 1, 1000):
        with pytest.raises(ValueError, match=f"the largest scale is {largest}"):
            spline_frame(shape, layout=layout, scales=scales)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: spline_frame((8, 8, 8)), "one or two dimensions"),
        (lambda: spline_frame((8, 0)), "each side"),
        (lambda: spline_frame((8, 3)), "sides of 4"),
        (lambda: spline_frame(8, -1), "degree"),
        (lambda: spline_frame(8, layout="log"), "layout"),
        (lambda: spline_frame((8, 8), wavelet="haar"), "wavelet must be"),
        (lambda: spline_frame(8, layout="polar", wavelet="gabor"), "needs the polar layout in 2-D"),
        (lambda: spline_frame((8, 8), orientations=3, wavelet="gabor"), "at least 4 orientations"),
        (lambda: Frame(torch.ones(8), torch.zeros(1, 8), spreads=-1), "spreads"),
        (lambda: spline_frame((10**5, 10**5)), "above the limit"),
        (lambda: spline_frame((512, 512), layout="uniform", scales=8), "number of bands"),
        (lambda: Frame(torch.ones(8), torch.ones(2, 9)), r"\(2, 9\)"),
        (lambda: Frame(torch.ones(8), torch.full((1, 8), torch.nan)), "NaN"),
        (lambda: Frame(torch.ones(8), torch.zeros(1, 8), scales=[0, 1]), "one entry"),
        (lambda: Frame.from_kernels(4, torch.ones(5), [torch.ones(2)]), "does not fit"),
    ],
)
def test_bad_frames_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_fractional_degree_is_refused():
    with pytest.raises(TypeError, match="degree must be a whole number"):
        spline_frame(8, 1.5)
