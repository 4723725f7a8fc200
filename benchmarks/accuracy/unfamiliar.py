"""How many images each model marks as unfamiliar, or refuses for their scale.

    python benchmarks/accuracy/unfamiliar.py FOLDER FOLDER... [--mnist FOLDER] [--models cnn scattering]

Each folder holds one sub-folder per class. A model is trained on each, and shown the others as other subjects.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

from rotsym_ext.data import read_mnist
from rotsym_ext.data.folders import load_labelled
from rotsym_ext.data.resize import fit_square
from rotsym_ext.learn.model_file import KINDS, estimator_class

TEST_IMAGES = 500
OTHER_IMAGES = 200
Part = tuple[np.ndarray, np.ndarray]


def resembling(images: np.ndarray, like: np.ndarray) -> np.ndarray:
    """`images` at the size and with the channels of `like`."""
    squares = np.stack([fit_square(image, like.shape[-1]) for image in images])
    squares = squares if squares.shape[1] == like.shape[1] else squares.mean(1, keepdims=True)
    return np.broadcast_to(squares, (len(squares), *like.shape[1:]))


def refused(model: Any, images: np.ndarray) -> float:
    """The share of images that are refused, each on its own. Only marked ones can be."""
    count = 0
    for image in images[model.is_unfamiliar(images)]:
        try:
            model.predict(image[None])
        except ValueError:
            count += 1
    return count / len(images)


def measure(name: str, sets: dict[str, Part], kind: str, count: int, seed: int) -> list[float]:
    images, labels = sets[name]
    rng = np.random.default_rng(seed)
    train, test = np.split(rng.permutation(len(labels))[: count + TEST_IMAGES], [count])
    model = estimator_class(kind)(random_state=seed).fit(images[train], labels[train])
    some = images[test[:50]]
    others = [
        resembling(sets[other][0][:: -(-len(sets[other][0]) // OTHER_IMAGES)], images)
        for other in sets
        if other != name
    ]
    blank = np.broadcast_to(np.median(some, axis=(2, 3), keepdims=True), some.shape)
    noise = rng.normal(some.mean((2, 3), keepdims=True), some.std((2, 3), keepdims=True), some.shape).clip(0, 1)
    shares = [model.is_unfamiliar(images[test]).mean(), refused(model, images[test])]
    shares += [min(model.is_unfamiliar(other).mean() for other in others)]
    shares += [model.is_unfamiliar(odd).mean() for odd in (blank, noise)]
    shares += [refused(model, some * factor) for factor in (1 / 16, 16)]
    absent = labels == rng.choice(np.unique(labels))
    model.fit(images[train[~absent[train]]], labels[train[~absent[train]]])
    return [*shares, model.is_unfamiliar(images[absent][:OTHER_IMAGES]).mean()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--mnist", type=Path)
    parser.add_argument("--models", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--labels", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    sets = {folder.name: (data.images, data.labels) for folder in options.folders for data in [load_labelled(folder)]}
    if options.mnist:
        digits, labels = (tensor[:2000].numpy() for tensor in read_mnist(options.mnist))
        sets["mnist"] = digits / np.float32(255), labels
    print("| set | model | held out | refused | other sets, worst | blank | noise | ÷16 | ×16 | absent class |")
    print("|---" * 10 + "|")
    for kind in options.models:
        for name in sets:
            shares = measure(name, sets, kind, options.labels, options.seed)
            print(f"| {name} | {kind} | {' | '.join(f'{share:.1%}' for share in shares)} |", flush=True)


if __name__ == "__main__":
    main()
