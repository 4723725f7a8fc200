import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from rotsym_ext.data import framing
from rotsym_ext.data.folders import load_labelled
from rotsym_ext.data.resize import fit_square, source_position


def discs(root, sides):
    """Each fills its file alike, so only the file's size tells them apart."""
    for index, side in enumerate(sides):
        rows, columns = np.indices((side, side)) - (side - 1) / 2
        (root / "ab"[index % 2]).mkdir(exist_ok=True)
        pixels = np.where(np.hypot(rows, columns) < 0.4 * side, 50, 200).astype(np.uint8)
        Image.fromarray(pixels).save(root / "ab"[index % 2] / f"{index}.png")
    return root


@pytest.mark.parametrize(("sides", "side"), [([100, 100, 104], 100), ([400, 400], 256), ([4, 4], 8)])
def test_files_of_about_one_size_keep_it_and_fill_the_square(sides, side, tmp_path):
    data = load_labelled(discs(tmp_path, sides))
    assert data.images.shape[2:] == (side, side) and data.preprocessing.span(30, 20) == 30
    assert load_labelled(tmp_path, max_side=64).preprocessing.side == min(side, 64)
    assert load_labelled(tmp_path, min_side=120).preprocessing.side == max(side, 120)


def test_a_large_set_is_shrunk_to_the_budget_and_one_past_memory_is_refused(tmp_path, monkeypatch):
    discs(tmp_path, [200] * 4)
    for budget, side in ((4 * 4 * 100**2, 100), (1, 64)):
        monkeypatch.setattr(framing, "BUDGET_BYTES", budget)
        assert load_labelled(tmp_path).preprocessing.side == side
    with pytest.raises(MemoryError, match="1,000,000 images of 64×512×512"):
        framing.check_memory(10**6, 64, 512)


@pytest.mark.parametrize("side", [None, 48])
def test_size_stays_in_the_pixels_where_it_varies(side, tmp_path):
    data = load_labelled(discs(tmp_path, [20, 40, 80, 160, 320, 320]), side=side)
    sides = np.array([Image.open(name).width for name in data.names])
    widths = 2 * np.sqrt((200 - 255 * data.images[:, 0]).mean((1, 2)) / 150 / np.pi)  # as shares of the square
    np.testing.assert_allclose(widths, [0.8 * n / data.preprocessing.span(n, n) for n in sides], rtol=0.03)
    assert widths.min() > 0.28 and (np.diff(widths[np.argsort(sides)][:5]) > 0.05).all()
    np.testing.assert_array_equal(data.preprocessing.load(data.names), data.images)


def test_a_small_copy_of_a_set_has_its_own_preprocessing(tmp_path):
    small = load_labelled(discs(tmp_path, [100, 150])).small()
    assert small.images.shape == (2, 1, 64, 64)
    np.testing.assert_array_equal(small.preprocessing.load(tmp_path), small.images)
    assert load_labelled(tmp_path, side=90).small().preprocessing.side == 90


@given(st.integers(1, 50), st.integers(1, 50), st.integers(8, 70), st.floats(1, 4))
def test_a_share_of_the_square_turns_with_its_image(height, width, side, factor):
    image, span = np.random.default_rng(0).random((2, height, width)), factor * max(height, width)
    square = fit_square(image, side, span)
    assert image.min() - 1e-5 <= square.min() <= square.max() <= image.max() + 1e-5
    np.testing.assert_allclose(
        fit_square(np.rot90(image, 1, (1, 2)), side, span), np.rot90(square, 1, (1, 2)), atol=1e-5
    )
    np.testing.assert_allclose(fit_square(image[..., ::-1], side, span), square[..., ::-1], atol=1e-5)


def test_the_surround_draws_no_edge_and_the_span_maps_back():
    ramp = np.broadcast_to(np.linspace(0, 1, 60), (1, 40, 60)).copy()
    assert np.abs(np.diff(fit_square(ramp, 128, 128))).max() < 0.07  # a bare edge would be 0.5
    ramp[0, 9:12, 44:47] = 9
    row, column = np.unravel_index(fit_square(ramp, 100, 150)[0].argmax(), (100, 100))
    assert (source_position(row, 100, 40, 150), source_position(column, 100, 60, 150)) == pytest.approx((10, 45), abs=1)
