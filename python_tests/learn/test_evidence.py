import functools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter

from rotsym_ext import RotationInvariantClassifier
from rotsym_ext.learn.cnn.evidence import find_evidence

SIDE = 24
# The radius and contrast of each class's disc. A blank is most like a small or a faint one.
KINDS = {"small": [(1.8, 0.6), (4, 0.6)], "faint": [(3, 0.25), (3, 0.7)], "opposite": [(3, -0.5), (3, 0.5)]}
CASES = [("small", True), ("small", False), ("faint", True), ("faint", False)]


def distances(centres):
    return np.linalg.norm(np.indices((SIDE, SIDE)) - np.asarray(centres)[..., None, None], axis=-3)


def disc(centre, radius, contrast):
    return contrast * np.clip(radius + 0.5 - distances(centre), 0, 1)


def scenes(kind, bright, labels, seed):
    """One disc anywhere among paler ones, on a noisy ground: the images, and where that disc and its rim lie."""
    rng, images, objects = np.random.default_rng(seed), [], []
    for label in labels:
        centre, (radius, contrast) = rng.uniform(4, SIDE - 5, 2), KINDS[kind][label]
        clutter = disc(rng.uniform(0, SIDE, (3, 2)), 3, 0.06).max(0)
        image = np.sign(contrast) * np.maximum(disc(centre, radius, abs(contrast)), clutter) + rng.normal(
            0.1, 0.02, (SIDE, SIDE)
        )
        images.append(1 - image if bright else image)
        objects.append(distances(centre) <= radius + 1.5)
    return np.float32(images)[:, None], np.array(objects)


@functools.cache
def fitted(kind, bright):
    labels = np.arange(64) % 2
    model = RotationInvariantClassifier(flip=bright, epochs=25, random_state=0, device="cpu")
    return model.fit(scenes(kind, bright, labels, 0)[0], labels).network_


def explain(network, image):
    return find_evidence(network, torch.from_numpy(np.ascontiguousarray(image, np.float32)))


@torch.no_grad()
def probabilities(network, images):
    return network(torch.from_numpy(np.float32(images))).softmax(1).numpy()


@pytest.mark.parametrize(("kind", "bright"), CASES)
def test_the_object_is_red_even_where_its_absence_scores_as_its_class(kind, bright):
    network, labels = fitted(kind, bright), np.arange(16) % 2
    images, objects = scenes(kind, bright, labels, 1)
    assert probabilities(network, images).argmax(1).tolist() == labels.tolist()
    emptied = np.where(objects[:, None], np.median(images), images)
    assert probabilities(network, emptied)[:, 0].min() > 0.8
    for image, inside in zip(images, objects, strict=True):
        found = explain(network, image)
        assert inside[int(found.y), int(found.x)]
        assert (found.heat[inside] > 0).mean() > 0.9
        assert found.heat[inside].mean() > 3 * np.abs(found.heat[~inside]).mean()


@functools.cache
def fitted_on_both_discs(seed):
    """The stronger of a dark and a bright disc gives the class, so neither can be ignored."""
    rng, labels, images = np.random.default_rng(0), np.arange(96) % 2, []
    for label in labels:
        centre, (radius, contrast) = rng.uniform(4, 8, 2), KINDS["opposite"][label]
        own = contrast * rng.uniform(0.3, 1.6)
        image = disc(centre, radius, own) + disc(centre + 11, radius, -own * rng.uniform(0.3, 0.7))
        images.append(image + rng.normal(0.1, 0.02, (SIDE, SIDE)))
    model = RotationInvariantClassifier(epochs=20, random_state=seed, device="cpu")
    return model.fit(np.float32(images)[:, None], labels).network_


@pytest.mark.parametrize("label", [0, 1])
def test_an_object_of_another_class_is_blue(label):
    networks, (radius, contrast) = [fitted_on_both_discs(seed) for seed in range(2)], KINDS["opposite"][label]
    image = 0.1 + disc((6, 7), radius, contrast) + disc((17, 16), radius, -0.5 * contrast)
    assert [probabilities(network, image[None, None]).argmax() for network in networks] == [label] * 2
    heat = sum(explain(network, image[None]).heat for network in networks)
    assert heat[6, 7] > -heat[17, 16] > 0.05 * heat.max()


# A blank scores as the small disc's class, so there a removal may move the traced experts' answer either way.
@pytest.mark.parametrize(
    ("case", "label", "removal"),
    [(case, 1, removal) for case in CASES for removal in ("ground", "blur")]
    + [(case, 0, "blur") for case in CASES[:2]],
)
def test_removing_the_hottest_pixels_costs_the_label_most(case, label, removal):
    network, rng, falls = fitted(*case), np.random.default_rng(0), []
    judge = network if label else lambda images: network.convolve(images)[0]
    for image in scenes(*case, [label] * 8, 2)[0]:
        ranks = explain(network, image).heat.argsort(None).argsort().reshape(SIDE, SIDE)
        hottest = ranks >= SIDE**2 - 40
        regions = [hottest, ranks < 40, np.roll(hottest, rng.integers(SIDE, size=2), (0, 1))]
        fill = np.median(image) if removal == "ground" else gaussian_filter(image, 3, axes=(1, 2))
        changed = [image] + [np.where(each, fill, image) for each in regions]
        before, *after = probabilities(judge, changed)[:, label]
        falls.append(before - after)
    hottest, *others = np.mean(falls if label else np.abs(falls), axis=0)
    assert hottest > max(0, *others) + 0.01


@settings(max_examples=8)
@given(st.sampled_from(CASES), st.integers(0, 1), st.integers(1, 3), st.integers(0, 2**32))
def test_the_heat_turns_with_the_image_and_mirrors_if_the_model_does(case, label, quarters, seed):
    network, (image,) = fitted(*case), scenes(*case, [label], seed)[0]

    def move(array):
        return np.rot90(array[..., ::-1] if network.flip else array, quarters, (-2, -1))

    heat = explain(network, image).heat
    np.testing.assert_allclose(explain(network, move(image)).heat, move(heat), atol=0.01 * heat.max())


@pytest.mark.parametrize("bright", [True, False])
def test_a_blank_has_no_heat(bright):
    network = fitted("small", bright)
    usual = explain(network, scenes("small", bright, [0], 1)[0][0]).heat.max()
    assert np.abs(explain(network, network.centre.expand(1, SIDE, SIDE).numpy()).heat).max() < 1e-3 * usual
