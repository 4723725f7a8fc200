"""Draw docs/images/speed.png from the tables of docs/performance.md."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from workloads import WORKLOADS

DOCS = Path(__file__).parents[2] / "docs"
PANELS = {"The op on a CPU": "CPU: two AMD Zen 5 cores", "The op on a GPU": "GPU: NVIDIA H100"}


def ratios(section: str) -> np.ndarray:
    """(workloads, 2): the fifth cell of each workload's first row in a table that `make bench` printed."""
    text = (DOCS / "performance.md").read_text(encoding="utf-8").partition(f"\n## {section}\n")[2]
    row = r"^\| {} \| [\d.e+]+ / [^|]+\|[^|]+\|[^|]+\| ([\d.]+) / ([\d.]+) \|"
    return np.array([re.findall(row.format(name), text, re.MULTILINE)[0] for name in WORKLOADS], dtype=float)


def main() -> None:
    figure, axes = plt.subplots(1, len(PANELS), figsize=(9, 2.9), sharex=True, sharey=True, layout="constrained")
    places = np.arange(len(WORKLOADS))
    for axis, (section, title) in zip(axes, PANELS.items(), strict=True):
        for shift, values, label in zip(
            (-0.2, 0.2), ratios(section).T, ("inference", "forward plus backward"), strict=True
        ):
            axis.bar_label(axis.barh(places + shift, values, 0.4, label=label), fmt="{:.1f}×", padding=2, fontsize=8)
        axis.axvline(1, color="black", linewidth=0.6)
        axis.set(title=title, yticks=places, yticklabels=list(WORKLOADS), xmargin=0.12)
        axis.spines[["top", "right"]].set_visible(False)
    axes[0].invert_yaxis()
    axes[0].legend(loc="lower right", frameon=False)
    figure.supxlabel(
        "speed relative to the fastest of PyTorch and, in CPU inference, OpenVINO and ONNX Runtime",
        fontsize=10,
    )
    figure.savefig(DOCS / "images/speed.png", dpi=110)


if __name__ == "__main__":
    main()
