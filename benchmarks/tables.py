"""Load objects from a table of fields, beside the same objects as small files; and refuse a table past the limit.

    python benchmarks/tables.py

All images are generated. Times are the medians of interleaved runs. Fields are decoded on other threads, so wall time
and CPU time differ. Memory is what NumPy and Python hold at the peak, beyond the array that is returned.
"""

import csv
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
import openpyxl
import typer
from PIL import Image
from scipy.ndimage import zoom

from rotsym_ext.data.folders import load_labelled
from rotsym_ext.data.sheets import MAX_ROWS


def write_sources(root: Path, fields: int, objects: int, field_side: int, size: int) -> dict[str, Path]:
    """16-bit grey PNGs of smooth shapes with a camera's noise. The tables' rows are shuffled."""
    rng, rows = np.random.default_rng(0), []
    shapes = zoom(rng.uniform(200, 3000, (32, 32)), field_side / 32, order=1)
    for label in "ab":
        (root / "files" / label).mkdir(parents=True)
    for number in range(fields):
        field = (shapes + rng.integers(0, 32, shapes.shape)).astype(np.uint16)
        Image.fromarray(field).save(root / f"{number}.png", compress_level=1)
        for index, (top, left) in enumerate(rng.integers(0, field_side - size, (objects // fields, 2)).tolist()):
            label, crop = "ab"[index % 2], Image.fromarray(field[top : top + size, left : left + size])
            crop.save(root / "files" / label / f"{number}_{index}.png", compress_level=1)
            rows.append([f"{number}.png", label, left + size / 2 - 0.25, top + size / 2 - 0.25, size])
    rows = [["path", "label", "x", "y", "size"], *(rows[index] for index in rng.permutation(len(rows)))]
    with open(root / "objects.csv", "w", newline="") as file:
        csv.writer(file).writerows(rows)
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(root / "objects.xlsx")
    return {"small files": root / "files", "CSV": root / "objects.csv", "xlsx": root / "objects.xlsx"}


def seconds(source: Path) -> tuple[float, float]:
    wall, cpu = time.perf_counter(), time.process_time()
    load_labelled(source)
    return time.perf_counter() - wall, time.process_time() - cpu


def extra_bytes(source: Path) -> int:
    tracemalloc.start()
    held = load_labelled(source).images.nbytes
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak - held


def refusal(root: Path) -> str:
    (table := root / "long.csv").write_text("path,label,x,y,size\n" + "0.png,a,100,100,64\n" * 2 * MAX_ROWS)
    start = time.process_time()
    try:
        load_labelled(table)
    except ValueError as error:
        return f"{2 * MAX_ROWS:,} rows are refused in {time.process_time() - start:.3f} s: {error}"
    raise AssertionError("the table was not refused")


def main(fields: int = 100, objects: int = 10_000, field_side: int = 1024, size: int = 64, runs: int = 5) -> None:
    with tempfile.TemporaryDirectory() as folder:
        sources = write_sources(Path(folder), fields, objects, field_side, size)
        times = [[seconds(source) for source in sources.values()] for _ in range(runs)]
        medians = np.median(times, axis=0)
        print("| source | wall time | beside small files | CPU time | beside small files | memory beyond the images |")
        print("|---|---|---|---|---|---|")
        for (name, source), median in zip(sources.items(), medians, strict=True):
            cells = (f"{own:.2f} s | {own / files:.2f}" for own, files in zip(median, medians[0], strict=True))
            print(f"| {name} | {' | '.join(cells)} | {extra_bytes(source) / 1e6:.0f} MB |")
        print(
            f"\nOne field is {2 * field_side**2 / 1e6:.1f} MB, and all are {2 * fields * field_side**2 / 1e6:.0f} MB."
        )
        print(refusal(Path(folder)))


if __name__ == "__main__":
    typer.run(main)
