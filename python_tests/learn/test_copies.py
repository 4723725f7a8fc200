import io
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from scipy import ndimage
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from rotsym_ext.data import make_squares
from rotsym_ext.data.folders import LabelledImages
from rotsym_ext.data.resize import fit_square
from rotsym_ext.learn.evaluation import neighbours
from rotsym_ext.learn.evaluation.copies import find_copies
from rotsym_ext.learn.evaluation.discs import Discs
from rotsym_ext.learn.labelled import evaluate


def textures(count, shape=(64, 64)):
    smooth = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(count, *shape, 3)), (0, 2, 2, 0))
    return [Image.fromarray(pixels) for pixels in np.clip(128 + 300 * smooth, 0, 255).astype(np.uint8)]


def shapes(count):
    return [Image.fromarray(np.uint8(255 * image[0])).convert("RGB") for image in make_squares(count, 64)[0].numpy()]


def loaded(pictures, side=32):
    return np.array([fit_square(np.asarray(picture).transpose(2, 0, 1), side) / 255 for picture in pictures])


def jpeg(picture, quality=60):
    picture.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file)


def turned(picture, angle, **options):
    return picture.rotate(angle, Image.Resampling.BILINEAR, **options)


EDITS = {
    "quarter turn": lambda picture, _: picture.transpose(Image.Transpose.ROTATE_90),
    "mirror": lambda picture, _: ImageOps.mirror(picture),
    "jpeg": lambda picture, _: jpeg(picture),
    "smaller": lambda picture, _: ImageOps.scale(picture, 0.5),
    "larger": lambda picture, _: ImageOps.scale(picture, 1.5),
    "darker": lambda picture, _: picture.point(lambda value: value // 3 + 20),
    "grey": lambda picture, _: picture.convert("L").convert("RGB"),
    "black corners": turned,
    "white corners": lambda picture, angle: picture.rotate(angle, fillcolor="white"),
    "reflected": lambda picture, angle: ndimage.rotate(picture, angle, reshape=False, order=1, mode="reflect"),
    "expanded": lambda picture, angle: turned(picture, angle, expand=True),
    "all": lambda picture, angle: jpeg(ImageOps.scale(turned(ImageOps.flip(picture), angle, expand=True), 0.8), 85),
}
SETS = {"textures": textures, "rectangles": lambda count: textures(count, (60, 80)), "shapes": shapes}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("kind", SETS)
def test_each_copy_joins_its_original_and_no_other(kind, edit):
    pictures = SETS[kind](20)
    copies = [EDITS[edit](picture, 7 + 17 * index) for index, picture in enumerate(pictures)]
    assert find_copies(loaded(pictures + copies)).tolist() == [*range(20)] * 2


@pytest.mark.parametrize(("count", "each"), [(20, 3), (10, 40), (12, 80)])
def test_many_turned_copies_are_one_set_without_their_original(count, each):
    rng = np.random.default_rng(0)
    copies = [turned(picture, rng.uniform(0, 360)) for picture in textures(count) for _ in range(each)]
    assert find_copies(loaded(copies)).tolist() == np.arange(count).repeat(each).tolist()


@pytest.mark.parametrize("count", [8, 30, 300])
@pytest.mark.parametrize("noise", [0.002, 0.02, 0.2])
def test_one_mark_on_independent_noise_is_no_copy(count, noise):
    images = np.random.default_rng(0).normal(0, noise, (count, 1, 24, 32))
    images[..., 10:14, 6:26] += 1
    images[::2, :, 2:22, 14:18] += 1
    assert find_copies(images).tolist() == [*range(count)]


@pytest.mark.parametrize("place", [np.s_[15, 15], np.s_[:3], np.s_[4:28, 4:28]])
def test_what_all_images_share_does_not_make_them_copies(place):
    rng = np.random.default_rng(0)
    images = rng.random((60, 32, 32), dtype=np.float32)
    images[(slice(None), *np.index_exp[place])] = 65535 * rng.random((32, 32))[place]
    assert find_copies(images[:, None]).tolist() == [*range(60)]


def test_look_alikes_are_not_chained_together():
    assert find_copies(make_squares(500, 32)[0].numpy()).max() == 499
    widths, offsets = np.random.default_rng(0).uniform(2, 8, (2, 300, 1, 1, 1)), np.arange(32) - 15.5
    blobs = np.exp(-np.square(offsets / widths[0]) - np.square(offsets[:, None] / widths[1]))
    assert np.bincount(find_copies(blobs)).max() <= 75  # each is nearly a zoom of the next


def test_plain_images_are_copies_only_of_their_equals():
    images = np.concatenate([np.ones((9, 3, 32, 32)) * np.arange(9).reshape(9, 1, 1, 1) // 3, loaded(textures(5))])
    assert find_copies(images).tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2, 3, 4, 5, 6, 7]


@settings(max_examples=60)
@given(
    st.tuples(st.integers(1, 12), st.integers(1, 5), st.integers(1, 70), st.integers(1, 70)),
    st.sampled_from([bool, np.uint8, np.int64, np.float16, np.float32, np.float64]),
)
def test_any_array_gives_repeatable_numbers_that_keep_exact_mirrors_together(shape, dtype):
    images = np.random.default_rng(0).integers(0, 2 if dtype is bool else 100, shape).astype(dtype)
    images = np.concatenate([images, images[..., ::-1]])
    before = images.copy()
    with np.errstate(all="raise", under="ignore"):
        found = find_copies(images)
    assert (found[: shape[0]] == found[shape[0] :]).all() and (found == find_copies(images)).all()
    assert list(dict.fromkeys(found)) == [*range(found.max() + 1)] and (images == before).all()


@pytest.mark.parametrize(("scale", "offset"), [(1e-30, 0), (1e38, 0), (1, 1e9), (-255, 0)])
def test_the_scale_of_values_does_not_matter(scale, offset):
    pictures = textures(12)
    images = loaded(pictures + [turned(picture, 30) for picture in pictures]).astype(np.float64)
    assert find_copies(images * scale + offset).tolist() == [*range(12)] * 2


def test_large_images_are_not_all_copied():
    images = np.random.default_rng(0).integers(0, 256, (40, 1, 600, 600), dtype=np.uint8)
    tracemalloc.start()
    find_copies(images)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.7 * images.nbytes


def test_the_work_for_each_image_does_not_grow_with_their_number(monkeypatch):
    compared, aligned, among, residuals = [], [], neighbours.nearest_among, Discs.residuals
    monkeypatch.setattr(neighbours, "nearest_among", lambda *a: compared.append(len(a[1]) * len(a[2])) or among(*a))
    monkeypatch.setattr(Discs, "residuals", lambda *a: aligned.append(len(a[1])) or residuals(*a))
    rng = np.random.default_rng(0)
    images = np.tile(rng.random((3000, 1, 12, 12)), (2, 1, 1, 1)) + rng.normal(0, 0.01, (6000, 1, 12, 12))
    found = find_copies(images)
    assert (found[:3000] == found[3000:]).mean() > 0.995 and found.max() >= 2990
    assert sum(compared) < 2000 * len(images) and sum(aligned) < 8 * len(images)


def test_a_classifier_that_only_memorises_is_not_flattered_by_copies():
    pictures, labels = textures(150), np.random.default_rng(1).integers(2, size=150)
    edits = [EDITS[name] for name in ("mirror", "jpeg", "smaller", "reflected")]
    images = loaded([edit(picture, 40) for edit in edits for picture in pictures])
    middles = FunctionTransformer(lambda X: np.sort(X[..., 12:20, 12:20].reshape(len(X), 3, -1)).reshape(len(X), -1))
    memoriser = make_pipeline(middles, KNeighborsClassifier(1))
    assert memoriser.fit(images[150:], np.tile(labels, 3)).score(images[:150], labels) > 0.95
    low, high = evaluate(memoriser, LabelledImages(images, np.tile(labels, 4), None, None)).interval
    assert low < 0.5 < high
