"""A TIFF is read by what it declares."""

import itertools
import struct
import tempfile
from pathlib import Path

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from rotsym_ext.data.images import read_image
from rotsym_ext.data.missing import fill_missing

BANDS = np.random.default_rng(0).integers(200, 4000, (13, 32, 48), dtype=np.uint16)
BYTES = (BANDS // 16).astype(np.uint8)
FLOATS = (BANDS / 4096).astype(np.float32)
CORNER = np.add(*np.mgrid[:32, :48]) > 47  # covers the last 16×16 tile
OPACITY = np.where(CORNER, 0, 255).astype(np.uint8)[None]
GEO = [(34735, "H", 4, (1, 1, 0, 0))]
RGB = {"photometric": "rgb"}
RGBA = {"photometric": "rgb", "extrasamples": ["unassalpha"]}
SEPARATE = {"photometric": "minisblack", "planarconfig": "separate"}
MASK = {"photometric": "mask", "subfiletype": 4}
REDUCED = {"subfiletype": 1}
TILED = {"tile": (16, 16)}


def last(bands):
    return np.moveaxis(bands, 0, -1)


def page(data, **options):
    return data, options


def pages(*parts, **writer):
    """Pages with no metadata of tifffile's, as other programs write them."""

    def write(path):
        with tifffile.TiffWriter(path, **writer) as tiff:
            for data, options in parts:
                tiff.write(data, **{"metadata": None, "software": False, **options})

    return write


def array(data, **options):
    return lambda path: tifffile.imwrite(path, data, **options)


def patched(write, code, field, value, index=0):
    """Overwrite the code (0), type (2) or value (8) in a tag's entry."""

    def patch(path):
        write(path)
        with tifffile.TiffFile(path) as tiff:
            offset = tiff.pages[index].tags[code].offset
        with path.open("r+b") as file:
            file.seek(offset + field)
            file.write(struct.pack("<I" if field == 8 else "<H", value))

    return patch


def nodata(text):
    return [(42113, "s", 0, text)]


def ome_xml(blocks="<TiffData/>", uuid="own", order="XYZCT", images=1, **attributes):
    attributes = {"SizeX": 48, "SizeY": 32, "SizeZ": 1, "SizeC": 1, "SizeT": 1, **attributes}
    listed = " ".join(f'{name}="{value}"' for name, value in attributes.items())
    image = f'<Image><Pixels DimensionOrder="{order}" Type="uint16" {listed}>{blocks}</Pixels></Image>'
    root = f'UUID="{uuid}"' if uuid else ""
    return f'<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" {root}>{image * images}</OME>'


def ome(count, *args, **attributes):
    return pages(page(BANDS[0], description=ome_xml(*args, **attributes)), *map(page, BANDS[1:count]))


def palette_with_alpha(path):
    image = Image.merge("PA", (Image.fromarray(BYTES[0]).convert("P"), Image.fromarray(OPACITY[0])))
    image.putpalette([value for index in range(256) for value in (index, 255 - index, 0)])
    image.save(path)


def filled(bands, holes=CORNER):
    return fill_missing(np.where(holes, np.nan, bands))


def over_grey(bands):
    return np.where(CORNER, 0.5, bands / 255)


THUMBNAIL = page(last(BYTES[:3, :7, :9]), **RGB, **REDUCED)
HALF = BANDS[0, ::2, ::2]
PRIVATE = pages(page(BANDS[0], extratags=[(65000, "s", 0, "a vendor's notes")]))
WITH_OPACITY = last(np.concatenate([BYTES[:3], OPACITY]))
TINT = np.arange(256, dtype=np.uint16) * np.array([[0], [257], [0]], np.uint16)
SWAPPED = '<TiffData IFD="0" FirstC="1"/><TiffData IFD="1" FirstC="0"/>'

READ = {
    "axes YXC": (array(last(BANDS[:5]), metadata={"axes": "YXC"}), BANDS[:5]),
    "axes YCX": (array(BANDS[:5].swapaxes(0, 1), metadata={"axes": "YCX"}), BANDS[:5]),
    "axes CHW": (array(BANDS[:5], metadata={"axes": "CHW"}), BANDS[:5]),
    "narrow": (array(BANDS[..., :5], metadata={"axes": "CYX"}), BANDS[..., :5]),
    "narrow pages": (pages(*map(page, BANDS[..., :5])), BANDS[..., :5]),
    "array of many rows": (array(np.tile(last(BANDS[:2]), (40, 1, 1))), np.tile(BANDS[:2], (1, 40, 1))),
    "array in one page": (array(BANDS[:5], truncate=True), BANDS[:5]),
    "imagej in one page": (array(BANDS[:5], imagej=True, truncate=True), BANDS[:5]),
    "imagej tinted": (array(BYTES[:2], imagej=True, colormap=TINT), BYTES[:2]),
    "mixed compression": (pages(page(BANDS[0]), page(BANDS[1], compression="zlib"), page(BANDS[2])), BANDS[:3]),
    "thumbnail first": (pages(THUMBNAIL, page(BANDS[0])), BANDS[:1]),
    "thumbnail above": (pages(page(HALF, subifds=1, **REDUCED), page(BANDS[0])), BANDS[:1]),
    "thumbnail between": (pages(page(BANDS[0]), THUMBNAIL, page(BANDS[1])), BANDS[:2]),
    "preview of full size": (pages(page(BANDS[0]), page(BANDS[1], **REDUCED)), BANDS[:1]),
    "named thumbnail": (pages(page(HALF, metadata={}, **REDUCED), page(BANDS[0], metadata={})), BANDS[:1]),
    "one level": (pages(page(BANDS[0], **REDUCED), page(HALF, **REDUCED)), BANDS[:1]),
    "unmarked pyramid": (pages(page(BANDS[0], **TILED), page(HALF, **TILED)), BANDS[:1]),
    "pyramid below": (pages(page(BANDS[0], subifds=1, metadata={}), page(HALF, metadata={})), BANDS[:1]),
    "full mask": (pages(page(BANDS[0]), page(np.ones_like(CORNER), **MASK)), BANDS[:1]),
    "mask": (pages(page(last(BYTES[:3]), **RGB), page(~CORNER, **MASK)), filled(BYTES[:3])),
    "mask first": (pages(page(~CORNER, metadata={}, **MASK), page(BANDS[0], metadata={})), filled(BANDS[:1])),
    "fourth channel.ome": (array(last(BANDS[:4]), **RGB), BANDS[:4]),
    "infrared by tifffile": (array(last(BYTES[:4]), metadata=None, **RGBA), BYTES[:4]),
    "infrared by gdal": (pages(page(last(BYTES[:4]), extratags=GEO, **RGBA)), BYTES[:4]),
    "infrared in 12 bits": (pages(page(last(BANDS[:4]), **RGBA)), BANDS[:4]),
    "unspecified band": (pages(page(WITH_OPACITY, extrasamples=[0], **RGB)), np.moveaxis(WITH_OPACITY, -1, 0)),
    "alpha by gdal": (pages(page(WITH_OPACITY, extratags=GEO, **RGBA)), filled(BYTES[:3])),
    "alpha by tifffile": (array(WITH_OPACITY, metadata=None, **RGBA), over_grey(BYTES[:3])),
    "soft alpha": (pages(page(last(BYTES[:4]), **RGBA)), 0.5 + (BYTES[:3] / 255 - 0.5) * BYTES[3] / 255),
    "palette with alpha": (palette_with_alpha, over_grey(np.stack([BYTES[0], ~BYTES[0], 0 * BYTES[0]]))),
    "white is zero": (pages(page(FLOATS[0], photometric="miniswhite")), 1 - FLOATS[:1]),
    "white is zero with alpha": (
        pages(page(np.dstack([~BYTES[0], OPACITY[0]]), photometric="miniswhite", extrasamples=["unassalpha"])),
        over_grey(BYTES[:1]),
    ),
    "no colour space": (patched(pages(page(BANDS[0])), 262, 0, 263), BANDS[:1]),
    "private tag out of the file": (patched(PRIVATE, 65000, 8, 2**30), BANDS[:1]),
    "private tag of no type": (patched(PRIVATE, 65000, 2, 99), BANDS[:1]),
    "unreadable no-data": (pages(page(BANDS[0], extratags=nodata("none"))), BANDS[:1]),
    "impossible no-data": (pages(page(np.full_like(BYTES[0], 241), extratags=nodata("-9999"))), [[[241] * 48] * 32]),
    "ome planes out of order": (ome(2, SWAPPED, SizeC=2), BANDS[1::-1]),
    "ome with an unlisted page": (ome(2, '<TiffData IFD="1"/>'), BANDS[1:2]),
    "ome of another size": (ome(1, SizeX=10**9, SizeC=3), BANDS[:1]),
    "ome that does not parse": (ome(1, "<TiffData>"), BANDS[:1]),
    "ome of a vast set": (ome(1, "<TiffData/><TiffData><UUID>other</UUID></TiffData>", SizeT=10**12), BANDS[:1]),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", READ)
def test_a_tiff_is_read_as_it_declares_and_in_silence(name, tmp_path, caplog):
    write, samples = READ[name]
    write(tmp_path / f"{name}.tif")
    np.testing.assert_allclose(read_image(tmp_path / f"{name}.tif").samples, samples, atol=1e-6)
    assert not caplog.records


@pytest.mark.parametrize("name", [name for name in READ if "many" not in name])
def test_a_cut_tiff_is_refused_unless_its_picture_is_whole(name, tmp_path):
    write, samples = READ[name]
    path = tmp_path / f"{name}.tif"
    write(path)
    whole = path.read_bytes()
    for length in [*np.linspace(8, len(whole), 12, dtype=int), *range(len(whole) - 200, len(whole), 23)]:
        path.write_bytes(whole[:length])
        try:
            found = read_image(path).samples
        except ValueError as error:
            assert name in str(error)
        else:
            np.testing.assert_allclose(found, samples, atol=1e-6)


def looped(path):
    pages(*[page(BYTES[0, :2, :2])] * 150)(path)
    with tifffile.TiffFile(path) as tiff, path.open("r+b") as file:
        file.seek(tiff.pages.next_page_offset)
        file.write(struct.pack("<I", tiff.pages[0].offset))


HYPERSTACK = BANDS[:10].reshape(2, 5, 32, 48)
REFUSED = {
    "bands or rows": (array(last(BANDS), metadata=None), "32 channels of 13×48 or 13 channels of 48×32"),
    "hyperstack": (array(HYPERSTACK, imagej=True, metadata={"axes": "TCYX"}), r"several images \(time × channel"),
    "hyperstack.ome": (array(HYPERSTACK, metadata={"axes": "ZCYX"}), r"several images \(channel × depth"),
    "positions": (ome(1, images=2), "several images"),
    "album": (pages(page(BANDS[0]), page(HALF)), "different sizes or types"),
    "mixed depths": (pages(page(BANDS[0]), page(BYTES[1])), "different sizes or types"),
    "palette pages": (pages(*[page(BYTES[0], colormap=TINT[:, ::-1])] * 2), "several images"),
    "absent channels": (ome(2, SizeC=3), "2 of the 3 planes"),
    "absent pages": (ome(1, '<TiffData PlaneCount="1000000000"/>', SizeT=10**9), "damaged"),
    "absent slices": (pages(page(BANDS[0], description="ImageJ=1.53\nimages=3\nslices=3\n")), "1 of the 3 images"),
    "no black": (pages(page(FLOATS[0] * 9, photometric="miniswhite")), "zero is white"),
    "mosaic": (pages(page(BANDS[0], photometric="cfa")), "colour space CFA"),
    "only a mask": (pages(page(CORNER, **MASK)), "no picture"),
    "all masked": (pages(page(BANDS[0]), page(np.zeros_like(CORNER), **MASK)), "nothing but missing"),
    "all no-data": (pages(page(0 * BANDS[0], extratags=nodata("0"))), "nothing but missing"),
    "never written": (patched(pages(page(BANDS[0], compression="zlib")), 279, 8, 0), "nothing but missing"),
    "lost no-data": (patched(pages(page(FLOATS[0], extratags=nodata("-9999"))), 42113, 8, 2**30), "GDAL_NODATA"),
    "lost format": (patched(pages(page(FLOATS[0])), 339, 2, 99), "SampleFormat"),
    "lost tiles": (patched(pages(page(BANDS[0], compression="zlib", **TILED)), 257, 8, 64), "damaged"),
    "vast tiles": (patched(pages(page(BANDS[0], **TILED)), 322, 8, 2**30), "tiles are past the limit"),
    "odd compression": (patched(pages(page(BANDS[0])), 259, 8, 32766), "compression NEXT"),
    "film": (pages(*[page(BYTES[0, :2, :2], metadata={})] * 1030), "1,024 pages"),
    "loop": (looped, "pages|damaged"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_an_ambiguous_or_damaged_tiff_is_named_with_its_cause(name, tmp_path):
    write, cause = REFUSED[name]
    write(tmp_path / f"{name}.tif")
    with pytest.raises(ValueError, match=f"{name}.tif: .*({cause})"):
        read_image(tmp_path / f"{name}.tif")


@given(st.permutations("ZCT"), st.sampled_from("ZCT"), st.integers(1, 3), st.booleans(), st.booleans())
def test_a_file_of_an_ome_set_gives_its_own_planes(order, across, count, renamed, alone):
    along = next(axis for axis in order if axis != across)
    blocks = "".join(
        f'<TiffData First{across}="{file}" First{along}="{plane}" IFD="{count - 1 - plane}">'
        f'<UUID FileName="{file}.ome.tif">id{file}</UUID></TiffData>'
        for file, plane in itertools.product(range(3), range(count))
    )
    sizes = {f"Size{across}": 3, f"Size{along}": count}
    with tempfile.TemporaryDirectory() as folder:
        for file in [1] if alone else range(3):
            xml = ome_xml(blocks, f"id{file}" if renamed else None, "XY" + "".join(order), **sizes)
            first, *others = BANDS[3 * file : 3 * file + count][::-1]
            pages(page(first, description=xml), *map(page, others))(Path(folder, f"{file}.ome.tif"))
        path = Path(folder, "1.ome.tif").rename(Path(folder, "new.tif" if renamed else "1.ome.tif"))
        np.testing.assert_array_equal(read_image(path).samples, BANDS[3 : 3 + count])


@pytest.mark.parametrize("compression", ["jpeg", "zlib"])
def test_a_ycbcr_pyramid_gives_its_first_level_in_rgb(compression, tmp_path):
    flat = np.full((32, 48, 3), (200, 40, 90), np.uint8)
    stored = np.asarray(Image.fromarray(flat).convert("YCbCr"))
    options = {"photometric": "ycbcr", "compression": compression, **TILED}
    pages(THUMBNAIL, page(stored, **options), page(~stored[::2, ::2], **options, **REDUCED))(tmp_path / "a.tif")
    np.testing.assert_allclose(last(read_image(tmp_path / "a.tif").samples), flat, atol=3)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    ("dtype", "value", "text"),
    [
        ("f4", -3.4e38, "-3.39999999999999996e+38"),
        ("f4", np.finfo("f4").min, "-3.40282e+38"),
        ("f4", -9999.9, "-9999,9"),
        ("f8", np.float32(9.96921e36), "9.96921e+36"),
        ("f8", np.finfo("f8").min, "-1.7976931348623157e+308"),
        ("f4", np.nan, "nan"),
        ("f4", 0, "0"),
        ("i2", -9999, "-9999.0"),
        ("i4", -(2**31), "-2147483648"),
        ("u2", 65535, "65535"),
        ("u1", 0, "0"),
        ("u1", 255, "255"),
    ],
)
def test_declared_no_data_is_filled_and_keeps_the_scale(dtype, value, text, sparse, tmp_path):
    stored = BYTES[0].astype(dtype)
    array(stored)(tmp_path / "clean.tif")
    stored[CORNER] = value
    tiles = [stored[top : top + 16, left : left + 16] for top in (0, 16) for left in (0, 16, 32)]
    tiles[-1] = None if sparse else tiles[-1]
    pages(page(iter(tiles), shape=(32, 48), dtype=dtype, extratags=nodata(text), **TILED))(tmp_path / "a.tif")
    picture = read_image(tmp_path / "a.tif")
    np.testing.assert_array_equal(picture.samples, filled(BYTES[:1]))
    assert picture.full == read_image(tmp_path / "clean.tif").full


def test_no_data_is_by_pixel_in_8_bit_colour_and_otherwise_by_band(tmp_path):
    holes = np.stack([CORNER, CORNER | CORNER[::-1], np.ones_like(CORNER)])
    colours = np.where(holes, 0, BYTES[:3])
    pages(page(last(colours), extratags=nodata("0"), **RGB))(tmp_path / "a.tif")
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif").samples, filled(colours))
    bands = np.where(holes, 0, BANDS[:3])
    pages(page(bands, extratags=nodata("0"), **SEPARATE))(tmp_path / "a.tif")
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif").samples, [*filled(bands[:2], holes[:2]), bands[2]])


METASERIES = '<MetaData><PlaneInfo><custom-prop id="Camera Bit Depth" type="float" value="12"/></PlaneInfo></MetaData>'


def tagged(*tag):
    return pages(page(BANDS[0], extratags=[tag]))


@pytest.mark.parametrize(
    ("write", "declared"),
    [
        (ome(1, SignificantBits=12), 4095),
        (ome(1, SignificantBits=10), None),
        (ome(1, SignificantBits=16), None),
        (tagged(281, "H", 1, 16383), 16383),
        (tagged(281, "H", 1, int(BANDS[0].max())), None),
        (tagged(51123, "s", 0, '{"BitDepth": 12}'), 4095),
        (tagged(51123, "s", 0, "no JSON"), None),
        (array(BANDS[0], imagej=True, metadata={"Info": '{"BitDepth": 14}'}), 16383),
        (array(BANDS[0], imagej=True, metadata={"Info": "notes"}), None),
        (pages(page(BANDS[0], description=METASERIES, software="MetaSeries")), 4095),
        (array(BANDS[0]), None),
    ],
)
def test_a_declared_depth_is_noted_and_changes_no_pixel(write, declared, tmp_path):
    write(tmp_path / "a.tif")
    picture = read_image(tmp_path / "a.tif")
    assert (picture.full, picture.declared) == (65535, declared)
    np.testing.assert_array_equal(picture.samples, BANDS[:1])
