"""Write the solar cells of `pip install elpv-dataset` as one folder per class.

    python benchmarks/accuracy/solar.py DATA/solar

It takes the 715 cells whose probability of a defect is 1, and a seeded sample of as many whose probability is 0.
"""

import shutil
from importlib.resources import files
from pathlib import Path

import numpy as np
import typer


def main(folder: Path) -> None:
    source = Path(str(files("elpv_dataset"))) / "data"
    names, probabilities, _ = np.loadtxt(source / "labels.csv", dtype=str, unpack=True)
    defective, functional = (names[probabilities.astype(float) == value] for value in (1, 0))
    functional = np.random.default_rng(0).choice(functional, len(defective), replace=False)
    for label, chosen in {"defective": defective, "functional": functional}.items():
        (folder / label).mkdir(parents=True)
        for name in chosen:
            shutil.copy(source / name, folder / label)


if __name__ == "__main__":
    typer.run(main)
