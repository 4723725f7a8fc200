"""Compare the scattering transform's speed and features with Kymatio's, and measure the error of its shortcuts.

    MALLOC_MMAP_THRESHOLD_=4000000000 MALLOC_TRIM_THRESHOLD_=8000000000 python benchmarks/scattering.py speed
    python benchmarks/scattering.py quality DATA/blood DATA/galaxies DATA/eurosat DATA/solar
    python benchmarks/scattering.py error
    python benchmarks/scattering.py picture

The two libraries use different filters, so their values differ. Scales, orientations, depth and the output's shape are
equal. Kymatio extends each image by reflection; "padded" gives our transform the same larger image and crops its
output in the same way, and "periodic" gives it the image as it is.
"""

import functools
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import typer
from matplotlib.figure import Figure
from rich.console import Console
from rich.table import Table
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor
from torch.nn import functional

from rotsym_ext.data import make_squares
from rotsym_ext.data.folders import load_labelled
from rotsym_ext.scattering import Scattering, spline_frame

# Images, channels, side and scales; each with 8 orientations and depth 2.
WORKLOADS = [(32, 3, 32, 2), (32, 3, 32, 3), (4, 3, 128, 3), (4, 3, 128, 4), (1, 3, 256, 3), (1, 3, 256, 4)]

Transform = Callable[[Tensor], Tensor]
app = typer.Typer(help=__doc__)


def kymatio_transform(side: int, scales: int) -> torch.nn.Module:
    # Kymatio 0.3.0's top-level import fails with recent SciPy.
    from kymatio.scattering2d.frontend.torch_frontend import ScatteringTorch2D

    return ScatteringTorch2D(scales, (side, side), L=8, max_order=2)


def padded_transform(side: int, scales: int, device: str) -> Transform:
    margin = 2**scales
    inner = Scattering(spline_frame((side + 2 * margin,) * 2, scales=scales)).to(device, torch.float32)
    return lambda images: inner(functional.pad(images, [margin] * 4, mode="reflect"))[..., 1:-1, 1:-1]


def milliseconds(transforms: list[Transform], images: Tensor, gradient: Tensor | None, repeats: int) -> list[float]:
    """Each transform's median time. They take turns, so that a busy machine slows all alike."""
    images = images.detach().requires_grad_(gradient is not None)
    times: list[list[float]] = [[] for _ in transforms]
    for _ in range(repeats + 1):
        for transform, record in zip(transforms, times, strict=True):
            start = time.perf_counter()
            features = transform(images)
            if gradient is not None:
                torch.autograd.grad(features, images, gradient)
            if images.is_cuda:
                torch.cuda.synchronize()
            record.append(time.perf_counter() - start)
    return [1e3 * statistics.median(record[1:]) for record in times]


@app.command()
def speed(device: str = "cpu", repeats: int = 7) -> None:
    """Milliseconds for inference / forward plus backward, and the ratio to Kymatio's."""
    table = Table("images", "scales", "Kymatio", "periodic", "ratio", "padded", "ratio")
    table.title = torch.cuda.get_device_name() if device == "cuda" else f"{torch.get_num_threads()} CPU threads"
    for count, channels, side, scales in WORKLOADS:
        images = torch.randn(count, channels, side, side, device=device)
        transforms: list[Transform] = [
            kymatio_transform(side, scales).to(device),
            Scattering(spline_frame((side, side), scales=scales)).to(device, torch.float32),
            padded_transform(side, scales, device),
        ]
        (shape,) = {transform(images).shape for transform in transforms}
        passes = [milliseconds(transforms, images, each, repeats) for each in (None, torch.randn(shape, device=device))]
        cells = [" / ".join(f"{times[0]:.1f}" for times in passes)]
        for ours in (1, 2):
            cells.append(" / ".join(f"{times[ours]:.1f}" for times in passes))
            cells.append(" / ".join(f"{times[0] / times[ours]:.1f}" for times in passes))
        table.add_row(f"{count}×{channels}×{side}×{side}", str(scales), *cells)
    Console(width=120).print(table)


def accuracy(transform: Transform, images: Tensor, labels: np.ndarray) -> float:
    """Of logistic regression on the standardised logarithms of the features' spatial means, over five folds."""
    means = torch.cat([transform(batch).mean((-2, -1)).flatten(1) for batch in images.split(32)])
    model = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    return cross_val_score(model, means.abs().clamp(min=1e-12).log().numpy(), labels, cv=5).mean()


@app.command()
def quality(folders: list[Path], side: int = 32, limit: int = 1000) -> None:
    """How well the features classify up to `limit` images of each folder, which has a sub-folder for each class."""
    wavelets = ["gabor", "sector"]
    table = Table("set", "images", "scales", "Kymatio", *wavelets)
    for folder in folders:
        data = load_labelled(folder, side=side)
        rows = np.random.default_rng(0).permutation(len(data.labels))[:limit]
        images = torch.as_tensor(data.images[rows], dtype=torch.float32).contiguous()
        for scales in (2, 3):
            frames = [spline_frame((side, side), scales=scales, wavelet=wavelet) for wavelet in wavelets]
            transforms = [kymatio_transform(side, scales), *(Scattering(frame).float() for frame in frames)]
            cells = [f"{accuracy(transform, images, data.labels[rows]):.1%}" for transform in transforms]
            table.add_row(folder.name, "×".join(map(str, images.shape)), str(scales), *cells)
    Console(width=120).print(table)


@app.command()
def error() -> None:
    """Each layer's relative error from subsampling, and the share of E2 that the omitted paths take with them."""
    torch.manual_seed(0)
    table = Table("signals", "frame", "layer 1", "layer 2", "layer 2, oversampling=2", "E2 omitted")
    for layout, side, scales in [("polar", 32, 2), ("polar", 128, 3), ("uniform", 32, 3)]:
        frame = spline_frame((side, side), layout=layout, scales=scales)
        network = functools.partial(Scattering, frame)
        lengths = torch.tensor([len(path) for path in network().paths])
        squares = torch.as_tensor(make_squares(4, side, seed=0)[0])
        for name, images in {"squares": squares, "white noise": torch.randn_like(squares)}.items():
            images = (images - images.mean((2, 3), keepdim=True)).double()
            exact = network(oversampling=math.inf)(images)  # the exact transform's values on the output grid
            cells = []
            for oversampling, layer in [(1, 1), (1, 2), (2, 2)]:
                gap = network(oversampling=oversampling)(images) - exact
                cells.append(gap[:, :, lengths == layer].norm() / exact[:, :, lengths == layer].norm())
            cells.append(1 - exact.norm() / network(paths="all", subsample=True, oversampling=math.inf)(images).norm())
            table.add_row(f"{name}, {side} px", f"{layout}, {scales} scales", *(f"{cell:.2%}" for cell in cells))
    Console(width=120).print(table)


@app.command()
def picture(path: str = "docs/images/frames.png") -> None:
    """Draw the manual's picture of the two layouts."""
    figure = Figure(figsize=(12.6, 3.7), layout="constrained")
    line, plane, space = figure.subplots(1, 3, width_ratios=[1.5, 1, 1.4])
    uniform = spline_frame(512)
    filters = torch.fft.fftshift(torch.cat([uniform.lowpass[None], uniform.bands]), dim=1)
    frequency = torch.arange(-256, 256) / 512
    line.plot(frequency, filters[1:].T, linewidth=1)
    line.plot(frequency, filters[0], "k", label="low-pass")
    line.plot(frequency, filters.sum(0), "k--", label="sum")
    line.plot(frequency, filters.square().sum(0), "k:", label="sum of squares")
    line.set(title="uniform, degree 3", xlabel="cycles per pixel", ylim=(0, 1.05), xlim=(-0.5, 0.5))
    line.legend(loc="upper center", ncols=3, bbox_to_anchor=(0.5, 0.9))

    polar = spline_frame((257, 257))
    axis = torch.arange(-128, 129) / 257
    for band, spectrum in enumerate(torch.fft.fftshift(polar.bands, dim=(1, 2))):
        plane.contour(axis, -axis, spectrum, [0.8 * spectrum.max()], colors=f"C{band // 16}", linewidths=0.8)
    plane.contourf(axis, -axis, torch.fft.fftshift(polar.lowpass), [0.8, 2], colors="k")
    plane.set(title="polar: each filter at 80% of its peak", xlabel="cycles per pixel", aspect="equal")

    kernels = torch.fft.fftshift(torch.fft.ifft2(polar.bands), dim=(1, 2)).real[:, 114:143, 114:143]
    kernels = (kernels / kernels.amax((1, 2), keepdim=True)).unflatten(0, (3, 16))[:, :4]
    space.imshow(kernels.transpose(1, 2).flatten(2).flatten(0, 1), cmap="RdBu_r", vmin=-1, vmax=1)
    space.set(title="polar: real parts in space", xlabel="orientation", ylabel="scale")
    space.set_xticks(range(14, 116, 29), "0123")
    space.set_yticks(range(14, 87, 29), "012")
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    app()
