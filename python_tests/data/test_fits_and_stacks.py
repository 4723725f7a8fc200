import sys

import numpy as np
import pytest
import tifffile
from astropy.io import fits

from rotsym_ext.data.folders import load_labelled
from rotsym_ext.data.images import image_shape, read_image
from rotsym_ext.data.listing import find_images
from rotsym_ext.data.missing import fill_missing

pytestmark = pytest.mark.filterwarnings("error")

COUNTS = np.random.default_rng(0).integers(1, 200, (3, 20, 30))
SKY = {"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN"}
CATALOGUE = fits.BinTableHDU.from_columns([fits.Column("x", "E", array=[1.0])])


def write(path, data, **cards):
    unit = fits.PrimaryHDU(data)
    unit.header.update(cards)
    unit.writeto(path)
    return path


@pytest.mark.parametrize("name", ["a.fits", "a.FIT", "a.fits.gz"])
@pytest.mark.parametrize("dtype", ["u1", "i2", "u2", "i4", "f4", "f8"])
def test_a_fits_image_has_its_first_row_at_the_bottom(dtype, name, tmp_path):
    write(tmp_path / name, COUNTS.astype(dtype))
    (path,) = find_images([tmp_path])
    np.testing.assert_array_equal(read_image(path).samples, COUNTS[:, ::-1].astype(dtype), strict=True)
    assert image_shape(path) == COUNTS.shape


@pytest.mark.parametrize(("scale", "zero"), [(1, 0), (1, 32768), (0.25, -7.5)])
def test_scaled_integers_and_blank_pixels(scale, zero, tmp_path):
    stored = COUNTS[0].astype("i2")
    stored[3:6, 4] = -32768
    with fits.open(write(tmp_path / "a.fits", stored), "update", do_not_scale_image_data=True) as units:
        units[0].header.update(BSCALE=scale, BZERO=zero, BLANK=-32768)
    values = np.where(stored == -32768, np.nan, stored.astype(float) * scale + zero)
    write(tmp_path / "nan.fits", values)
    for name in ("a.fits", "nan.fits"):
        np.testing.assert_allclose(read_image(tmp_path / name).samples, fill_missing(values[None, ::-1]), rtol=1e-5)


@pytest.mark.parametrize("kind", [fits.ImageHDU, fits.CompImageHDU])
def test_the_first_image_extension_is_read(kind, tmp_path):
    science, weights = (kind(plane.astype("i2")[None]) for plane in COUNTS[:2])
    fits.HDUList([fits.PrimaryHDU(), CATALOGUE, science, weights]).writeto(tmp_path / "a.fits")
    np.testing.assert_array_equal(read_image(tmp_path / "a.fits").samples, COUNTS[:1, ::-1])


@pytest.mark.parametrize(
    ("cards", "step"),
    [
        ({**SKY, "CD1_1": -1e-4, "CD2_2": 1e-4}, -1),
        ({**SKY, "CD1_2": 1e-4, "CD2_1": 1e-4}, -1),
        ({**SKY, "CDELT1": 1e-4, "CDELT2": 1e-4}, 1),
        ({**SKY, "CDELT1": 1e-4, "CDELT2": 1e-4, "PC1_1": -1.0}, -1),
        ({"CTYPE1": "DEC--TAN", "CTYPE2": "RA---TAN", "CDELT1": 1e-4, "CDELT2": 1e-4}, -1),
        ({"CTYPE1": "PIXEL", "CDELT1": 1.0, "CDELT2": 1.0}, -1),
        (SKY, -1),
        ({"ROWORDER": "TOP-DOWN"}, 1),
    ],
)
def test_handedness_is_the_skys_and_y_is_the_stored_row(cards, step, tmp_path):
    write(tmp_path / "a.fits", COUNTS[0].astype("f4"), **cards)
    np.testing.assert_array_equal(read_image(tmp_path / "a.fits").samples[0], COUNTS[0, ::step])
    (tmp_path / "t.csv").write_text("path,label,group,x,y,size\na.fits,a,1,20,5,8\na.fits,b,2,5,14,8\n")
    np.testing.assert_array_equal(load_labelled(tmp_path / "t.csv").images[0, 0], COUNTS[0, 1:9, 16:24][::step])


@pytest.mark.parametrize("array", [COUNTS.astype(">u2"), COUNTS.T.astype("f4").T, COUNTS.transpose(1, 2, 0)[None]])
def test_an_npy_file_is_an_image(array, tmp_path):
    np.save(tmp_path / "a.npy", array)
    np.save(tmp_path / "labels.npy", np.arange(9))
    np.save(tmp_path / "centres.npy", np.ones((40, 2)))
    np.save(tmp_path / "a_seg.npy", {"masks": 1})
    (path,) = find_images([tmp_path])
    np.testing.assert_array_equal(read_image(path).samples, COUNTS)


def stack(axes, shape, **options):
    return lambda path: tifffile.imwrite(path, np.ones(shape, "u1"), metadata={"axes": axes}, **options)


REFUSED = {
    "cube.fits": (lambda path: write(path, COUNTS, CTYPE3="VELO-LSR"), "3 planes along VELO-LSR; .*projection"),
    "series.fits": (lambda path: write(path, np.ones((2, 2, 9, 9))), "depth or time; .*projection"),
    "table.fits": (lambda path: CATALOGUE.writeto(path), "holds no image"),
    "cut.fits": (lambda path: path.write_bytes(write(path, COUNTS).read_bytes()[:5000]), "damaged"),
    "film.npy": (lambda path: np.save(path, np.ones((5, 9, 9, 3))), "a stack of shape .*projection"),
    "deep.npy": (lambda path: np.save(path, np.ones((70, 80, 80), "u1")), "depth or time, .*projection"),
    "pickle.npy": (lambda path: np.save(path, {"a": 1}), "pickled"),
    "list.npy": (lambda path: np.save(path, np.ones(9)), "list of numbers"),
    "cut.npy": (lambda path: (np.save(path, COUNTS), path.write_bytes(path.read_bytes()[:999])), "damaged"),
    "cells.tif": (stack("ZCYX", (5, 2, 9, 9), imagej=True), r"depth × channel\); .*projection"),
    "cells.ome.tif": (stack("TZYX", (5, 2, 9, 9)), "time.*projection"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_file_that_is_no_image_gets_advice(name, tmp_path):
    make, cause = REFUSED[name]
    make(tmp_path / name)
    with pytest.raises(ValueError, match=f"{name}: .*{cause}"):
        read_image(tmp_path / name)


def test_fits_without_astropy_says_what_to_install(tmp_path, monkeypatch):
    write(tmp_path / "a.fits", COUNTS)
    monkeypatch.setitem(sys.modules, "astropy.io", None)
    with pytest.raises(ValueError, match=r"a\.fits: .*pip install astropy"):
        read_image(tmp_path / "a.fits")


@pytest.mark.parametrize(("axis", "options"), [("Z", {"imagej": True}), ("T", {"ome": True}), ("Z", {})])
def test_depth_or_time_is_never_taken_for_colour_or_read_in_silence(axis, options, tmp_path):
    def save(name, planes):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        metadata = {"axes": f"{axis}YX"}
        tifffile.imwrite(tmp_path / name, planes.astype("u1"), photometric="minisblack", metadata=metadata, **options)

    save("a/1.tif", COUNTS)
    save("b/1.tif", COUNTS)
    with pytest.warns(UserWarning, match="stack of 3 planes in (depth|time), which are taken as channels.*projection"):
        assert load_labelled(tmp_path).images.shape[1] == 3
    for flat in "ab":
        save(f"{flat}/1.tif", COUNTS[:1])
        save(f"{'ba'[flat == 'b']}/1.tif", COUNTS)
        with pytest.raises(ValueError, match=r"stack of 3 planes in (depth|time), but .* 1 channel.*projection"):
            load_labelled(tmp_path)


@pytest.mark.parametrize(
    ("name", "save", "named"),
    [
        ("a.npy", np.save, False),
        ("a.fits", write, False),
        ("a.tif", tifffile.imwrite, False),
        ("a.fits", lambda path, planes: write(path, planes, CTYPE3="BAND"), True),
        ("a.tif", lambda path, planes: tifffile.imwrite(path, planes, metadata={"axes": "CYX"}), True),
        ("a.tif", lambda path, planes: tifffile.imwrite(path, planes, ome=True, metadata={"axes": "CYX"}), True),
    ],
)
def test_many_planes_that_the_file_does_not_name_get_advice(name, save, named, tmp_path, recwarn):
    for label in "ab":
        (tmp_path / label).mkdir()
        save(tmp_path / label / name, np.tile(COUNTS, (2, 1, 1)).astype("u1"))
    assert load_labelled(tmp_path).images.shape[1] == 6
    advice = ["6 planes in an unnamed axis" in str(each.message) for each in recwarn]
    assert advice == ([] if named else [True])


def test_channels_whose_rows_run_opposite_ways_are_not_laid_over_each_other(tmp_path):
    write(tmp_path / "g.fits", COUNTS[0], **SKY, CDELT1=1e-4, CDELT2=1e-4)
    write(tmp_path / "r.fits", COUNTS[0])
    (tmp_path / "t.csv").write_text("path_g,path_r,label\ng.fits,r.fits,a\ng.fits,g.fits,b\n")
    with pytest.raises(ValueError, match=r"row 2: .*r\.fits: counts its rows from the other end"):
        load_labelled(tmp_path / "t.csv")
