import struct
import tracemalloc
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from rotsym_ext.data.images import read_image
from rotsym_ext.data.resize import fit_square, source_position, square_position

RGB = np.random.default_rng(0).integers(0, 256, (9, 14, 3), dtype=np.uint8)
GREY = RGB[..., 0]
OPAQUE = np.dstack([RGB, np.full_like(GREY, 255)])
DEEP = np.random.default_rng(1).integers(291, 695, (9, 14, 5), dtype=np.uint16)


def expected(samples, full=255):
    return np.atleast_3d(samples).transpose(2, 0, 1) / full


def pillow(samples, mode=None, **options):
    return lambda path: Image.fromarray(samples).convert(mode).save(path, **options)


def tiff(samples, **options):
    return lambda path: tifffile.imwrite(path, samples, **options)


def png(samples):
    return lambda path: path.write_bytes(imagecodecs.png_encode(np.ascontiguousarray(samples)))


def pages(*arrays):
    return lambda path: [tifffile.imwrite(path, array, append=True) for array in arrays]


ENCODINGS = {
    "colour.png": (pillow(RGB), expected(RGB)),
    "colour.bmp": (pillow(RGB), expected(RGB)),
    "colour.webp": (pillow(RGB, lossless=True), expected(RGB)),
    "lzw.tif": (pillow(RGB, compression="tiff_lzw"), expected(RGB)),
    "cmyk.tif": (pillow(RGB, "CMYK"), expected(RGB)),
    "opaque.png": (pillow(OPAQUE), expected(RGB)),
    "opaque.tif": (tiff(OPAQUE, photometric="rgb"), expected(RGB)),
    "planar.tif": (tiff(RGB.transpose(2, 0, 1), photometric="rgb", planarconfig="separate"), expected(RGB)),
    "widened.png": (png(RGB * np.uint16(257)), expected(RGB)),
    "float.tif": (tiff(RGB / 255, photometric="rgb"), expected(RGB)),
    "really a png.jpg": (pillow(RGB, format="PNG"), expected(RGB)),
    "really a tiff.png": (pillow(RGB, format="TIFF"), expected(RGB)),
    "broken exif.png": (pillow(RGB, exif=b"Exif\0\0not a directory"), expected(RGB)),
    "broken exif.webp": (pillow(RGB, lossless=True, exif=b"Exif\0\0not a directory"), expected(RGB)),
    "grey as colour.png": (pillow(GREY, "RGB"), expected(GREY)),
    "grey alpha.png": (pillow(GREY, "LA"), expected(GREY)),
    "palette.png": (pillow(GREY, "P"), expected(GREY)),
    "palette.tif": (pillow(GREY, "P"), expected(GREY)),
    "palette.gif": (pillow(GREY), expected(GREY)),
    "inverted.tif": (tiff(255 - GREY, photometric="miniswhite"), expected(GREY)),
    "bits.png": (pillow(GREY > 127), expected(GREY > 127, 1)),
    "bits.tif": (pillow(GREY > 127), expected(GREY > 127, 1)),
    "deep grey.png": (png(DEEP[..., 0]), expected(DEEP[..., 0], 65535)),
    "deep grey.pgm": (pillow(DEEP[..., 0].astype(np.int32)), expected(DEEP[..., 0], 65535)),
    "deep colour.png": (png(DEEP[..., :3]), expected(DEEP[..., :3], 65535)),
    "big-endian.tif": (tiff(DEEP[..., 0], byteorder=">"), expected(DEEP[..., 0], 65535)),
    "signed.tif": (tiff(-DEEP[..., 0].astype(np.int16)), expected(DEEP[..., 0], -32767)),
    "counts.tif": (tiff(DEEP[..., 0].astype(np.float32)), expected(DEEP[..., 0], 1)),
    "channels first.tif": (tiff(DEEP.transpose(2, 0, 1)), expected(DEEP, 65535)),
    "channels last.tif": (tiff(DEEP), expected(DEEP, 65535)),
    "four channels.tif": (tiff(DEEP[..., :4], photometric="rgb"), expected(DEEP[..., :4], 65535)),
    "imagej.tif": (tiff(DEEP.transpose(2, 0, 1)[:2], imagej=True), expected(DEEP[..., :2], 65535)),
    "channels.ome.tif": (tiff(DEEP.transpose(2, 0, 1), metadata={"axes": "CYX"}), expected(DEEP, 65535)),
    "appended.tif": (pages(*DEEP.transpose(2, 0, 1)), expected(DEEP, 65535)),
}


@pytest.mark.parametrize("name", ENCODINGS)
def test_every_encoding_gives_the_picture_at_full_depth(name, tmp_path):
    write, pixels = ENCODINGS[name]
    write(tmp_path / name)
    np.testing.assert_allclose(read_image(tmp_path / name).pixels, pixels, atol=1e-6)


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_jpeg_keeps_its_colours(mode, tmp_path):
    pillow(np.full((16, 16, 3), (200, 40, 90), dtype=np.uint8), mode, quality=95)(tmp_path / "a.jpg")
    np.testing.assert_allclose(read_image(tmp_path / "a.jpg").pixels.mean((1, 2)) * 255, (200, 40, 90), atol=3)


@pytest.mark.parametrize("suffix", [".png", ".tif", ".webp"])
@pytest.mark.parametrize("ink", [0, 255])
def test_a_drawing_on_a_transparent_ground_stays_visible(ink, suffix, tmp_path):
    drawn = GREY > 127
    pillow(np.dstack([np.full_like(RGB, ink), drawn * np.uint8(255)]), lossless=True)(tmp_path / f"a{suffix}")
    np.testing.assert_allclose(read_image(tmp_path / f"a{suffix}").pixels[0], np.where(drawn, ink / 255, 0.5))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(orientation, tmp_path):
    exif = Image.Exif()
    exif[274] = orientation
    for name in ("a.jpg", "a.png"):
        pillow(RGB, exif=exif)(tmp_path / name)
        with Image.open(tmp_path / name) as image:
            upright = expected(np.asarray(ImageOps.exif_transpose(image)))
        np.testing.assert_allclose(read_image(tmp_path / name).pixels, upright, atol=1e-6)
    tag = [(274, "H", 1, orientation)]
    tiff(RGB, extratags=tag)(tmp_path / "a.tif")
    np.testing.assert_allclose(read_image(tmp_path / "a.tif").pixels, upright, atol=1e-6)
    flat = np.kron(RGB[:2, :3], np.ones((16, 16, 1), dtype=np.uint8))
    tiff(flat, extratags=tag)(tmp_path / "plain.tif")
    tiff(flat, extratags=tag, compression="jpeg", subsampling=(1, 1))(tmp_path / "jpeg.tif")
    np.testing.assert_allclose(*(read_image(tmp_path / name).pixels for name in ("plain.tif", "jpeg.tif")), atol=0.03)


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def huge_png(width, height):
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0))
    return lambda path: path.write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", b"") + chunk(b"IEND", b""))


REFUSED = {
    "empty.png": (lambda path: path.touch(), "damaged"),
    "text.jpg": (lambda path: path.write_text("not found"), "damaged"),
    "nan.tif": (tiff(np.full(GREY.shape, np.nan)), "nothing but missing"),
    "complex.tif": (tiff(GREY.astype(np.complex64)), "complex64"),
    "large.png": (huge_png(10_000, 10_000), "limit"),
    "vast.png": (huge_png(100_000, 100_000), "limit"),
    "thin.png": (huge_png(2, 20_000_000), "1,000,000 pixels a side"),
    "scan.dcm": (lambda path: path.write_bytes(bytes(128) + b"DICM" + bytes(99)), "DICOM files are not supported"),
    "scan.tif": (lambda path: path.write_bytes(b"II*\0" + bytes(124) + b"DICM" + bytes(99)), "DICOM"),
    "sky.png": (lambda path: path.write_bytes(b"SIMPLE  =                    T".ljust(2880)), "damaged"),
    "cells.csv": (lambda path: path.write_text("path,label"), "a table"),
    "phone.jpg": (lambda path: path.write_bytes(b"\0\0\0\x18ftypheic" + bytes(99)), "HEIC"),
    "figure.png": (pillow(RGB, format="PDF"), "PDF"),
    "wavelets.jpg": (lambda path: path.write_bytes(imagecodecs.jpeg2k_encode(RGB)), "JPEG 2000"),
    "CELLS.DM4": (lambda path: path.write_bytes(bytes(99)), "Gatan"),
    "large.tif": (tiff(None, shape=(10_000, 10_000), dtype="uint8"), "limit"),
    "stack.tif": (tiff(np.zeros((70, 80, 80), np.uint8)), "70 channels"),
    "film.tif": (tiff(np.stack([RGB, RGB])), "several images"),
    "album.tif": (pages(GREY, GREY[:5]), "several images"),
    "film.gif": (pillow(GREY, save_all=True, append_images=[Image.fromarray(~GREY)]), "animation"),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", REFUSED)
def test_an_unusable_file_is_named_with_its_cause(name, tmp_path):
    write, cause = REFUSED[name]
    write(tmp_path / name)
    with pytest.raises(ValueError, match=f"{name}: .*{cause}"):
        read_image(tmp_path / name)


@pytest.mark.parametrize("name", ENCODINGS)
def test_a_cut_file_is_never_read_as_another_picture(name, tmp_path):
    write, pixels = ENCODINGS[name]
    path = tmp_path / name
    write(path)
    whole = path.read_bytes()
    for length in np.linspace(1, len(whole) - 1, 20).astype(int):
        path.write_bytes(whole[:length])
        try:
            found = read_image(path).pixels
        except ValueError as error:
            assert name in str(error)
        else:
            # Pages appended one by one and then cut off leave a sound file with fewer channels.
            np.testing.assert_allclose(found, pixels[: len(found)] if name == "appended.tif" else pixels, atol=1e-6)


@pytest.mark.parametrize("name", [name for name in ENCODINGS if name.endswith("png") and "tiff" not in name])
def test_a_png_with_a_hole_is_refused(name, tmp_path):
    path = tmp_path / name
    ENCODINGS[name][0](path)
    whole = path.read_bytes()
    for start in range(whole.index(b"IDAT") + 8, len(whole) - 16, 7):
        path.write_bytes(whole[:start].ljust(len(whole), b"\0"))  # as a download into a reserved file leaves it
        with pytest.raises(ValueError, match="damaged"):
            read_image(path)


@pytest.mark.parametrize(("samples", "declared"), [(1, 4095), (16, None), (90, None)], ids=["low", "high", "bright"])
def test_a_png_declares_its_depth_only_if_it_was_not_stretched(samples, declared, tmp_path):
    samples = DEEP[..., 0] // 3 * np.uint16(samples)
    whole = imagecodecs.png_encode(samples)
    (tmp_path / "a.png").write_bytes(whole[:33] + chunk(b"sBIT", bytes([12])) + whole[33:])
    picture = read_image(tmp_path / "a.png")
    assert (picture.full, picture.declared) == (65535, declared)
    np.testing.assert_array_equal(picture.samples[0], samples)


@pytest.mark.parametrize("shape", [(2, 300_000), (300_000, 2), (700, 20_000)])
def test_a_long_image_is_fitted_rightly_in_memory_that_follows_its_size(shape):
    along = np.argmax(shape)
    ramp = np.broadcast_to(np.linspace(0, 1, max(shape), dtype=np.float32), (1, min(shape), max(shape)))
    image = np.ascontiguousarray(ramp if along else ramp.swapaxes(1, 2))
    tracemalloc.start()
    square = fit_square(image, 256)[0]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * image.nbytes
    # Across the ramp, the differences from the ground add up to the thickness of the image.
    sums = (square.astype(float) - 0.5).sum(axis=1 - along)
    thickness = min(shape) / max(shape) * 256
    line = ((np.arange(256) + 0.5) / 256 - 0.5) * thickness
    np.testing.assert_allclose(sums[1:-1], line[1:-1], atol=1e-3 * thickness + 1e-5)


@given(st.integers(1, 50), st.integers(1, 50), st.integers(8, 33))
def test_fitting_commutes_with_turns_and_mirrors_and_keeps_the_range(height, width, side):
    image = np.random.default_rng(0).random((2, height, width), dtype=np.float32)
    square = fit_square(image, side)
    assert square.shape == (2, side, side) and square.dtype == np.float32
    assert image.min() - 1e-5 <= square.min() and square.max() <= image.max() + 1e-5
    np.testing.assert_allclose(fit_square(np.rot90(image, 1, (1, 2)), side), np.rot90(square, 1, (1, 2)), atol=1e-5)
    np.testing.assert_allclose(fit_square(image[..., ::-1], side), square[..., ::-1], atol=1e-5)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float64])
@pytest.mark.parametrize("axes", [(0, 1, 2), (1, 2, 0), (0, 2, 1), (2, 1, 0)])
def test_a_large_image_in_any_layout_is_filtered_as_pillow_filters_it(dtype, axes):
    image = np.random.default_rng(0).integers(0, 256, (3, 600, 600)).astype(dtype)
    stored = image.transpose(axes).copy().transpose(np.argsort(axes))
    planes = [Image.fromarray(plane.astype(np.float32)).resize((37, 37), Image.Resampling.BILINEAR) for plane in image]
    np.testing.assert_allclose(fit_square(stored, 37), np.stack(planes), atol=2e-3)
    assert np.ptp(fit_square(np.full_like(stored, 77)[:, :500], 37)) == 0


@pytest.mark.parametrize("mode", ["L", "P", "RGB", "RGBA"])
def test_a_large_file_is_read_whole_and_stays_in_its_own_type(mode, tmp_path):
    pillow(np.tile(RGB, (50, 30, 1)), mode)(tmp_path / "a.png")
    with Image.open(tmp_path / "a.png") as image:
        samples = np.atleast_3d(image.convert("L" if mode == "L" else "RGB")).transpose(2, 0, 1)
    np.testing.assert_array_equal(read_image(tmp_path / "a.png").samples, samples, strict=True)


def test_a_disc_stays_round_and_in_its_place():
    rows, columns = np.mgrid[:90, :200]
    square = fit_square((np.hypot(rows - 40, columns - 150) < 25)[None], 40)[0]
    places = np.mgrid[:40, :40].reshape(2, -1)
    centre, spread = np.average(places, axis=1, weights=square.ravel()), np.cov(places, aweights=square.ravel().clip(0))
    assert spread[0, 0] == pytest.approx(spread[1, 1], rel=0.01)
    assert source_position(centre[0], 40, 90, 200) == pytest.approx(40, abs=0.1)
    assert square_position(150, 40, 200, 200) == pytest.approx(centre[1], abs=0.02)
