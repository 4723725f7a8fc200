"""Images on another scale of values get the answer that they would have had, or a refusal that names both ranges."""

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st

from rotsym_ext.data.folders import load_labelled
from rotsym_ext.learn.model_file import KINDS, estimator_class

# Each stores fractions of full brightness.
SCALES = {
    "uint8": lambda x: np.uint8(np.round(255 * x)),
    "uint16": lambda x: np.uint16(np.round(65535 * x)),
    "12 bits": lambda x: np.uint16(np.round(4095 * x)),
    "declared 12 bits": lambda x: np.uint16(np.round(4095 * x)),
    "0-1": np.float32,
    "0-255": lambda x: np.float32(255 * x),
    "0-4095": lambda x: np.float32(4095 * x),
    "standardised": lambda x: np.float32((x - 0.5) / 0.1),
}
FULL = ["uint8", "uint16", "declared 12 bits", "0-1"]
KNOWN_IN_FILES = {(a, b) for a in FULL for b in FULL} | {("0-255", "uint8"), ("0-4095", "12 bits")}
KNOWN_IN_FILES |= {("12 bits", "declared 12 bits"), ("declared 12 bits", "12 bits")}
KNOWN_IN_ARRAYS = {(a, b) for same in (["uint8", "uint16", "0-1"], ["uint8", "0-255"]) for a in same for b in same}
RANGES = r"has values from \S+ to \S+.* have values from \S+ to \S+"


def pictures(count, seed):
    """Bars of two lengths, whose brightness varies twofold."""
    rng = np.random.default_rng(seed)
    images = rng.uniform(0.1, 0.2, (count, 12, 12))
    for index, image in enumerate(images):
        image[4:8, 2 : 6 + 4 * (index % 2)] += 0.75
    return images * rng.uniform(0.5, 1, (count, 1, 1))


def write(folder, images, scale):
    for index, image in enumerate(images):
        (folder / str(index % 2)).mkdir(exist_ok=True, parents=True)
        tags = [(281, "H", 1, 4095)] if "declared" in scale else []  # MaxSampleValue
        tifffile.imwrite(folder / str(index % 2) / f"{index:02} {scale}.tif", SCALES[scale](image), extratags=tags)
    return sorted(folder.glob(f"*/* {scale}.tif"), key=lambda path: path.name)


@pytest.mark.parametrize("trained", [scale for scale in SCALES if scale != "standardised"])
def test_files_are_converted_or_refused(trained, tmp_path):
    write(tmp_path / "train", pictures(20, 0), trained)
    preprocessing, images = load_labelled(tmp_path / "train").preprocessing, pictures(6, 1)
    expected = preprocessing.load(write(tmp_path / "same", images, trained))
    for given_as in SCALES:
        for path, right in zip(write(tmp_path / given_as, images, given_as), expected, strict=True):
            try:
                np.testing.assert_allclose(preprocessing.read(path), right, atol=0.005 * right.max(), err_msg=given_as)
            except ValueError as error:
                assert (trained, given_as) not in KNOWN_IN_FILES and given_as != trained
                with pytest.raises(ValueError, match=RANGES):
                    raise error


@pytest.mark.parametrize("other", ["uint8", "uint16", "12 bits", "declared 12 bits", "0-1", "0-255"])
@pytest.mark.parametrize("usual", ["uint8", "uint16", "12 bits", "0-1", "0-255"])
def test_one_training_set_is_brought_to_one_scale_or_refused(usual, other, tmp_path):
    for scale, count, seed in ((usual, 12, 0), (other, 4, 1)):
        write(tmp_path / "mixed", pictures(count, seed), scale)
    try:
        peaks = load_labelled(tmp_path / "mixed").images.max((1, 2, 3))
    except ValueError as error:
        assert (usual, other) not in KNOWN_IN_FILES and usual != other
        with pytest.raises(ValueError, match=RANGES):
            raise error
    else:
        assert peaks.max() < 2.2 * peaks.min()


def test_an_export_is_refused_even_where_dim_training_images_span_its_values(tmp_path):
    write(tmp_path / "train", pictures(40, 0) * np.geomspace(0.02, 1, 40)[:, None, None], "12 bits")
    preprocessing = load_labelled(tmp_path / "train").preprocessing
    for path in write(tmp_path / "export", pictures(8, 1) * np.geomspace(0.02, 1, 8)[:, None, None], "uint8"):
        with pytest.raises(ValueError, match=r"\(8-bit\), but .*\(16-bit\)"):
            preprocessing.read(path)


def classifier(kind):
    return estimator_class(kind)(random_state=0, **({"epochs": 2} if kind == "cnn" else {}))


@pytest.mark.parametrize("trained", ["uint8", "12 bits", "0-1", "0-255"])
@pytest.mark.parametrize("kind", KINDS)
def test_arrays_are_converted_or_refused(kind, trained):
    model, images = classifier(kind).fit(SCALES[trained](pictures(20, 0)), np.arange(20) % 2), pictures(6, 1)
    expected = model.predict_proba(SCALES[trained](images))
    for given_as, encode in SCALES.items():
        try:
            np.testing.assert_allclose(model.predict_proba(encode(images)), expected, atol=0.03, err_msg=given_as)
        except ValueError as error:
            assert (trained, given_as) not in KNOWN_IN_ARRAYS and given_as != trained
            assert model.is_unfamiliar(encode(images)).all()
            with pytest.raises(ValueError, match=RANGES):
                raise error


@pytest.mark.parametrize("kind", KINDS)
def test_an_array_on_two_scales_is_refused(kind):
    images = pictures(20, 0)
    images[5:8] *= 255
    with pytest.raises(ValueError, match=rf"X\[5\] \(and 2 more\): {RANGES}"):
        classifier(kind).fit(images, np.arange(20) % 2)


@pytest.mark.parametrize("factor", [1 / 16, 16])
def test_one_class_of_lower_contrast_on_another_scale_is_refused(factor):
    images = 4095 * pictures(20, 0)
    images[::2] = factor * (images[::2] / 3 + 1500)
    with pytest.raises(ValueError, match=RANGES):
        classifier("scattering").fit(images, np.arange(20) % 2)


def test_dark_frames_can_be_trained_on():
    images = 4095 * pictures(20, 0)
    images[::2] = np.random.default_rng(0).normal(100, 2, (10, 12, 12))
    assert classifier("scattering").fit(images, np.arange(20) % 2).score(images, np.arange(20) % 2) == 1


def test_a_dark_frame_among_many_is_only_unfamiliar():
    model, images = classifier("scattering").fit(pictures(20, 0), np.arange(20) % 2), pictures(40, 1)
    images[7] /= 100
    assert model.predict_proba(images)[7].max() <= 0.55 and model.is_unfamiliar(images)[7]


@settings(max_examples=15)
@given(st.integers(0, 2**16), st.floats(0, 1.5), st.floats(0, 100), st.floats(10, 1000))
def test_objects_of_any_brightness_on_one_background_are_one_scale(seed, spread, background, brightness):
    rng = np.random.default_rng(seed)
    images = rng.normal(background, 1, (160, 12, 12))
    images[::2, 4:8, 4:8] += brightness * rng.lognormal(0, spread, (80, 1, 1))
    model = classifier("scattering").fit(images[:100], np.arange(100) % 2)
    assert model.score(images[100:], np.arange(60) % 2) > 0.85
