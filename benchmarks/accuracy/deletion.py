"""Whether `explain` puts its heat on the object, and whether the label depends on the hottest pixels.

    python benchmarks/accuracy/deletion.py MODEL FOLDER

FOLDER holds images, at any depth, that MODEL was not trained on. They are grouped by the label that they get. Each way
of removing has three mean falls of that label's probability, in percentage points: without the hottest pixels, without
the same region moved to random places, and without the coldest pixels.

The two columns on the object hold only for sets with one object in the middle of each image.
"""

from pathlib import Path

import numpy as np
import torch
import typer
from scipy import ndimage

from rotsym_ext.data.listing import find_images
from rotsym_ext.learn.cnn.evidence import find_evidence
from rotsym_ext.learn.cnn.network import Network
from rotsym_ext.learn.model_file import load_model

REMOVALS = ("median ground", "blur", "inpainting", "another image's ground")
RANDOM_PLACES = 4
OBJECT_CONTRAST = 0.4  # of the greatest near the middle


def central_object(image: np.ndarray) -> np.ndarray:
    """The connected pixels that stand out from the median around the middle of (C, side, side), and a rim."""
    side = image.shape[-1]
    contrast = ndimage.gaussian_filter(np.linalg.norm(image - np.median(image, (1, 2), keepdims=True), axis=0), 1)
    middle = np.hypot(*(np.indices((side, side)) - (side - 1) / 2)) < side / 8
    peak = (contrast * middle).argmax()
    regions, _ = ndimage.label(contrast >= OBJECT_CONTRAST * contrast.flat[peak])
    return ndimage.binary_dilation(ndimage.binary_fill_holes(regions == regions.flat[peak]), iterations=side // 32 or 1)


def remove(image: np.ndarray, region: np.ndarray, other: np.ndarray) -> np.ndarray:
    """The image without `region`, in each way of `REMOVALS`."""
    side = image.shape[-1]
    ground = np.median(image, (1, 2), keepdims=True)
    blurred = ndimage.gaussian_filter(image, side / 8, axes=(1, 2))
    nearest = ndimage.distance_transform_edt(region, return_distances=False, return_indices=True)
    inpainted = ndimage.gaussian_filter(image[:, nearest[0], nearest[1]], side / 32, axes=(1, 2))
    corner = side // 4
    tiled = np.pad(other[:, :corner, :corner], [(0, 0), (0, side - corner), (0, side - corner)], "symmetric")
    return np.stack([np.where(region, fill, image) for fill in (ground, blurred, inpainted, tiled)])


def probabilities(network: Network, images: np.ndarray) -> np.ndarray:
    """The network's own: `predict_proba` would also answer to how unfamiliar a removal makes the image."""
    with torch.no_grad():
        return torch.cat([network(batch) for batch in torch.from_numpy(images).split(32)]).double().softmax(1).numpy()


def regions_to_remove(heat: np.ndarray, share: float, rng: np.random.Generator) -> list[np.ndarray]:
    """The hottest pixels, the coldest, and the hottest moved to random places."""
    ranks, area = heat.argsort(None).argsort().reshape(heat.shape), round(share * heat.size)
    hottest = ranks >= heat.size - area
    moved = [np.roll(hottest, shift, (0, 1)) for shift in rng.integers(len(heat), size=(RANDOM_PLACES, 2))]
    return [hottest, ranks < area, *moved]


def main(model: Path, folder: Path, share: float = 0.05, per_label: int = 40, seed: int = 0) -> None:
    """`share` is the part of the image that is removed."""
    loaded, rng = load_model(model, refittable=False), np.random.default_rng(seed)
    network = loaded.classifier.network_
    images = loaded.preprocessing.load(find_images([folder]))
    before = probabilities(network, images)
    print(f"| label | images | peak on the object | object is red | {' | '.join(REMOVALS)} |\n" + "|---" * 8 + "|")
    for label in np.unique(before.argmax(1)):
        rows = rng.permutation(np.flatnonzero(before.argmax(1) == label))[:per_label]
        hits, falls = [], []
        for row in rows:
            image, other = images[row], images[row - rng.integers(1, len(images))]
            found, inside = find_evidence(network, torch.from_numpy(image)), central_object(image)
            hits.append((inside[int(found.y), int(found.x)], found.heat[inside].sum() > 0))
            removed = np.concatenate([remove(image, each, other) for each in regions_to_remove(found.heat, share, rng)])
            falls.append(before[row, label] - probabilities(network, removed)[:, label].reshape(-1, len(REMOVALS)))
        hottest, coldest, *moved = 100 * np.mean(falls, axis=0)
        cells = [str(loaded.classifier.classes_[label]), str(len(rows)), *(f"{each:.0%}" for each in np.mean(hits, 0))]
        cells += [f"{a:.2f} / {b:.2f} / {c:.2f}" for a, b, c in zip(hottest, np.mean(moved, 0), coldest, strict=True)]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
