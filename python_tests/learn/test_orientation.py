import numpy as np
import pytest

from rotsym_ext import RotationInvariantClassifier

KINDS = np.array(["comet", "disc", "rod"])


def blobs(count, seed):
    """Noisy shapes near the centre, their labels, and how far each is turned counter-clockwise."""
    rng = np.random.default_rng(seed)
    kinds, angles = np.arange(count) % 3, rng.uniform(0, 360, count)
    rows, columns = np.mgrid[:16, :16] - 7.5
    shifts = rng.normal(0, 0.4, (count, 1, 1, 2)) @ (1, 1j)
    z = (columns - 1j * rows + shifts) * np.exp(-1j * np.radians(angles))[:, None, None]
    comet = np.exp(-((abs(z - 2) / 2.5) ** 4)) + 0.5 * np.exp(-(((z.real + 3) / 3) ** 4) - z.imag**2)
    shapes = [comet, np.exp(-((abs(z) / 4) ** 4)), np.exp(-((z.real / 6) ** 4) - (z.imag / 1.8) ** 4)]
    return np.choose(kinds[:, None, None], shapes) + rng.normal(0, 0.05, z.shape), KINDS[kinds], angles


@pytest.fixture(scope="module", params=[False, True])
def model(request):
    return RotationInvariantClassifier(request.param, 0, epochs=15, device="cpu").fit(*blobs(72, 0)[:2])


@pytest.mark.parametrize(("kind", "period"), [("comet", 360), ("rod", 180)])
def test_the_angle_undoes_the_turn_up_to_the_shapes_symmetry(model, kind, period):
    images, labels, angles = blobs(45, 1)
    found = model.explain(images[labels == kind])
    given = [
        (each.angle, true) for each, true in zip(found, angles[labels == kind], strict=True) if each.period == period
    ]
    assert len(given) >= 12  # of 15
    poses = np.exp(2j * np.pi * np.sum(given, axis=1) / period)
    assert np.abs(np.angle(poses / poses.mean())).max() * period / (2 * np.pi) < 15


def test_a_disc_and_a_blank_image_have_no_angle(model):
    images, labels, _ = blobs(30, 2)
    found = model.explain(np.concatenate([images[labels == "disc"], np.zeros((1, 16, 16))]))
    assert {(each.angle, each.period) for each in found} == {(None, None)}


def test_a_quarter_turn_moves_the_angle_by_exactly_that(model):
    image = blobs(3, 3)[0][2]
    plain, turned = model.explain([image, np.rot90(image)])
    assert turned.angle == (plain.angle - 90) % 180
