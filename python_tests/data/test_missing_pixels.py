import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rotsym_ext.data.images import from_array
from rotsym_ext.data.missing import fill_missing

ROWS, COLUMNS = np.mgrid[:48, :61]
CORNER = ROWS + COLUMNS < 20
SCATTERED = np.random.default_rng(0).random(ROWS.shape) < 0.1


@given(st.integers(1, 40), st.integers(1, 40), st.floats(0, 1), st.integers(0, 99))
def test_the_fill_commutes_with_turns_and_mirrors_and_keeps_what_was_measured(height, width, share, seed):
    rng = np.random.default_rng(seed)
    image = rng.random((2, height, width), dtype=np.float32) + 5
    holes = rng.random(image.shape) < share
    holes[:, : height // 2, : width // 2] = True
    holes[:, -1, -1] = False
    image[holes] = np.nan
    filled = fill_missing(image)
    np.testing.assert_array_equal(np.isnan(image), holes)
    np.testing.assert_array_equal(filled[~holes], image[~holes])
    assert np.nanmin(image) - 1e-5 <= filled.min() and filled.max() <= np.nanmax(image) + 1e-5
    np.testing.assert_allclose(fill_missing(np.rot90(image, 1, (1, 2))), np.rot90(filled, 1, (1, 2)), atol=1e-5)
    np.testing.assert_allclose(fill_missing(image[..., ::-1]), filled[..., ::-1], atol=1e-5)


@pytest.mark.parametrize("holes", [CORNER, SCATTERED, ROWS % 8 < 2], ids=["corner", "scattered", "stripes"])
def test_the_fill_makes_no_edge_and_keeps_the_brightness(holes):
    galaxy = 100 + COLUMNS / 10 + 50 * np.exp(-((ROWS - 24) ** 2 + (COLUMNS - 30) ** 2) / 100)
    filled = fill_missing(np.where(holes, np.nan, galaxy)[None])[0]
    assert np.abs(filled - galaxy).max() < 0.05 * np.ptp(galaxy)
    assert filled.mean() == pytest.approx(galaxy.mean(), abs=0.002 * np.ptp(galaxy))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_what_is_no_measurement_is_missing(dtype):
    limits = [] if dtype == np.float16 else [np.finfo(dtype).min, np.finfo(np.float32).max, -3.40282e38]
    for marker in [np.nan, np.inf, -np.inf, *limits]:
        image = np.full(CORNER.shape, 7, dtype)
        image[CORNER] = marker
        np.testing.assert_allclose(from_array(image, "a").pixels, 7, rtol=1e-6)


def test_a_whole_image_is_not_copied():
    image = np.ones((2, 5, 6))
    assert fill_missing(image) is image and fill_missing(image, np.zeros((5, 6), bool)) is image


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("planes", "cause"),
    [
        ([np.nan, np.nan], "the image has nothing but missing"),
        ([1, np.nan], "channel 2 has nothing but missing"),
        ([1, 1e40], "too large"),
        ([1, np.where(CORNER, np.nan, 1e40)], "too large"),
    ],
)
def test_an_image_that_cannot_be_filled_is_refused_by_name(planes, cause):
    with pytest.raises(ValueError, match=f"row 3: .*{cause}"):
        from_array(np.stack([np.broadcast_to(plane, CORNER.shape) for plane in planes]), "row 3")
