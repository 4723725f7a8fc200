import tracemalloc

import numpy as np
import pytest
import tifffile
from PIL import Image

from rotsym_ext.data.folders import load_labelled
from rotsym_ext.data.listing import find_images
from rotsym_ext.data.readers import map_ahead


def save(path, shape=(16, 16), value=51):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.broadcast_to(np.uint8(value), shape).copy()).save(path)


@pytest.fixture
def folder(tmp_path):
    for label in ("a", "b"):
        for patient in range(3):
            save(tmp_path / label / f"p{patient}_1.png")
    return tmp_path


def test_a_folder_as_people_keep_it(tmp_path):
    save(tmp_path / "cafe\u0301 noir" / "Photo 1.PNG", (20, 10))
    save(tmp_path / "cafe\u0301 noir" / "slide 2" / "é.Bmp", (20, 20, 3), (255, 0, 51))
    save(tmp_path / "tea" / "x.TIFF", (300, 200))
    save(tmp_path / "overview.png")
    for name in (".ipynb_checkpoints/a.png", "__MACOSX/tea/a.png", "tea/@eaDir/a.png", "tea/.hidden/a.png"):
        save(tmp_path / name)
    for name in ("tea/._x.TIFF", "tea/Thumbs.db", "tea/notes.txt", ".DS_Store"):
        (tmp_path / name).write_text("clutter")
    (tmp_path / "tea" / "loop").symlink_to(tmp_path)
    with pytest.warns(UserWarning, match=r"outside the class folders.*overview\.png"):
        data = load_labelled(tmp_path, side=20)
    assert data.labels.tolist() == ["café noir", "café noir", "tea"]
    assert data.images.shape == (3, 3, 20, 20)
    np.testing.assert_allclose(data.images.mean((2, 3)), [[0.2] * 3, [1, 0, 0.2], [0.2] * 3], atol=1e-5)
    np.testing.assert_array_equal(data.preprocessing.load(find_images([tmp_path / "tea"])), data.images[2:])


def test_groups_come_from_file_names(folder):
    assert load_labelled(folder, group_pattern=r"p(\d)_").groups.tolist() == list("012012")
    assert load_labelled(folder, group_pattern="^[^_]+").groups.tolist() == ["p0", "p1", "p2"] * 2
    with pytest.raises(ValueError, match=r"p2_1\.png.*does not match"):
        load_labelled(folder, group_pattern="p[01]")
    with pytest.raises(ValueError, match="not a regular expression"):
        load_labelled(folder, group_pattern="*_")
    save(folder / "b" / "slide 7" / "p9_a.jpg")
    assert load_labelled(folder, group_pattern=r"^(\w+?)_").groups[-1] == "p9"


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda root: (root / "c").mkdir(), "c: this class has no images"),
        (lambda root: (root / "b").rename(root / ".b"), "at least two classes, found only 'a'"),
        (lambda root: [(root / a).rename(root / b) for a, b in (("a", "train"), ("b", "Test"))], "splits"),
        (lambda root: (root / "b" / "cut.png").write_bytes(b"\x89PNG"), "cut.png: damaged"),
        (
            lambda root: tifffile.imwrite(root / "a" / "0.tif", np.ones((5, 16, 16), "u1")),
            "0.tif: is a stack of 5 planes",
        ),
        (
            lambda root: tifffile.imwrite(root / "a" / "0.tif", np.full((16, 16), 200.0)),
            "0.tif: .* 200, but .* 51 .*one scale",
        ),
        (lambda root: (root / "c").symlink_to(root / "unmounted"), "c: a link to .*unmounted"),
        (lambda root: (root / "a" / "slide").symlink_to(root / "unmounted"), "a/slide"),
        (lambda root: [save(root / name / "1.png") for name in ("Cell", "cell")], "'Cell' and 'cell' differ only"),
        (lambda root: [save(root / name / "1.png") for name in ("cell", "cell ")], "'cell' and 'cell ' differ only"),
        (lambda root: [save(root / name / "1.png") for name in ("images", "masks")], "'masks' beside 'images'"),
        (lambda root: [save(root / "a" / name / "1.png") for name in ("img", "GT")], "a: 'GT' beside 'img'"),
        (lambda root: [save(root / name / "1.png") for name in ("train", "val")], "splits"),
        (lambda root: [(root / "c").mkdir(), (root / "c" / "1.dcm").touch()], "c: .*no images.*1.dcm"),
    ],
)
def test_a_folder_that_cannot_be_used_names_the_cause(folder, spoil, message):
    spoil(folder)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        load_labelled(folder)


def test_names_that_only_resemble_mistakes_are_classes(folder):
    for name in ("A", "mask", "no_mask", "train"):
        save(folder / name / "1.png")
    assert set(load_labelled(folder).labels) == {"A", "a", "b", "mask", "no_mask", "train"}


def test_images_of_other_types_are_not_dropped_in_silence(folder):
    (folder / "a" / "scan.CZI").touch()
    for read in (load_labelled, lambda root: find_images([root])):
        with pytest.warns(UserWarning, match=r"left out 1 image.*scan\.CZI"):
            read(folder)


def test_an_array_named_after_a_picture_is_no_further_example(folder):
    for name in ("p0_1", "p1_1_mask", "p0_1_2", "other"):
        np.save(folder / "a" / name, np.full((16, 16), 51, np.uint8))
    with pytest.warns(UserWarning, match=r"left out 2 image.*p0_1\.npy"):
        assert len(load_labelled(folder).labels) == 8


def test_a_grey_model_takes_colour_files(folder):
    preprocessing = load_labelled(folder).preprocessing
    save(folder / "green.png", (8, 8, 3), (0, 255, 0))
    np.testing.assert_allclose(preprocessing.read(folder / "green.png"), np.full((1, 16, 16), 0.587), atol=1e-6)


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 2, 3, 1)])
def test_npz_with_channels_first_or_last(axes, tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (4, 3, 12, 12), dtype=np.uint8)
    np.savez(tmp_path / "a.npz", X=images.transpose(axes), y=[[b"u"], [b"v"], [b"u"], [b"v"]], groups=[1, 1, 2, 2])
    data = load_labelled(tmp_path / "a.npz")
    np.testing.assert_allclose(data.images, images / 255, atol=1e-6)
    assert (data.labels.tolist(), data.groups.tolist()) == (list("uvuv"), [1, 1, 2, 2])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"pixels": np.zeros((2, 8, 8))}, "named images and labels"),
        ({"X": np.zeros((2, 64)), "y": [0, 1]}, "expected images as"),
        ({"X": np.zeros((2, 16, 16, 40)), "y": [0, 1]}, "16 channels of 40×16 or 40 channels of 16×16"),
        ({"X": np.zeros((2, 8, 8)), "y": np.eye(2)}, "one label for each"),
        ({"X": np.zeros((2, 8, 8)), "y": [1, 1]}, "two classes"),
        ({"X": np.zeros((2, 8, 8)), "y": np.array([0, {}])}, "pickle"),
        ({"X": np.stack([np.zeros((8, 8)), np.full((8, 8), np.nan)]), "y": [0, 1]}, r"\[1\]: has NaN"),
    ],
)
def test_an_npz_that_cannot_be_used_names_the_cause(arrays, message, tmp_path):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(ValueError, match=rf"a\.npz.*{message}"):
        load_labelled(tmp_path / "a.npz")


@pytest.mark.parametrize("ahead", [0, 1, 64])
def test_files_are_read_in_order_and_only_a_little_ahead(ahead):
    items, begun = range(500), []
    assert list(map_ahead(str, items, ahead)) == list(map(str, items))
    results = map_ahead(begun.append, items, ahead)
    next(results)
    results.close()
    assert len(begun) <= ahead + 1


def test_full_size_images_are_not_kept(tmp_path):
    for index in range(200):
        save(tmp_path / str(index % 2) / f"{index}.bmp", (200, 200))
    tracemalloc.start()
    load_labelled(tmp_path, side=8)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200 * 200 * 200 * 4 / 5
