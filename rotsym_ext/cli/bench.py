"""`rotsym bench`: the op on the user's own shape, beside plain PyTorch."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from ..arguments import whole_number
from ..outputs import check_benchmark_path
from .parameters import Device

if TYPE_CHECKING:
    from ..benchmarking.workload import Workload

Entry = TypeVar("Entry")

app = typer.Typer()

_COPIES = 8  # of the images and weights: the contenders', and those on the way to their process


def _list(help: str) -> Any:
    return typer.Option(metavar="LIST", help=help)


@app.command()
def bench(
    images: Annotated[str, typer.Option(metavar="NxCxHxW", help="The batch's shape, such as 32x3x64x64.")],
    channels: Annotated[str, _list("Each layer's channels, such as 16,16.")],
    kernels: Annotated[str, _list("Each layer's kernel size. In each such list, one entry serves all layers.")] = "3",
    strides: Annotated[str, _list("Each layer's stride.")] = "1",
    slopes: Annotated[str, _list("Each layer's slope, from 0 (ReLU) to 1 (no activation).")] = "0",
    pools: Annotated[str, _list("Each layer's 2×2 pooling: none, max or avg.")] = "none",
    heads: Annotated[int, typer.Option(min=1, help="Scores for each image.")] = 1,
    groups: Annotated[int, typer.Option(min=1, help="Independent networks.")] = 1,
    bound: Annotated[int, typer.Option(min=0, help="Positions at each border that do not compete.")] = 0,
    angles: Annotated[int, typer.Option(min=1, help="Evenly spaced angles.")] = 8,
    flip: Annotated[bool, typer.Option("--flip", help="Add the mirrored views.")] = False,
    expand: Annotated[bool, typer.Option(help="Enlarge the canvas so that no angle crops anything.")] = True,
    fill: Annotated[str, _list("Outside the image: a number, one for each channel, edge or reflect.")] = "0",
    interpolation: Annotated[str, typer.Option(metavar="NAME", help="nearest or bilinear.")] = "nearest",
    per_view: Annotated[bool, typer.Option("--per-view", help="Keep each view's maximum.")] = False,
    dense: Annotated[bool, typer.Option("--dense", help="Compute every score, as score_maps does.")] = False,
    input_gradient: Annotated[bool, typer.Option("--input-gradient", help="Differentiate the images too.")] = False,
    baselines: Annotated[str, _list("Add any of compiled, openvino and onnxruntime to the baselines.")] = "",
    seconds: Annotated[float, typer.Option(help="How long to time each contender in each mode.")] = 1.0,
    threads: Annotated[int | None, typer.Option(min=1, help="For every contender. [default: torch's]")] = None,
    avx2: Annotated[bool, typer.Option("--avx2", help="Hold the contenders to AVX2.")] = False,
    device: Device = None,
    cuda_graphs: Annotated[bool, typer.Option("--cuda-graphs", help="Replay every contender as a graph.")] = False,
    json: Annotated[Path | None, typer.Option(metavar="FILE", help="Also save the figures (.json).")] = None,
) -> None:
    """Time the op on a shape of your own beside plain PyTorch: inference, training and peak memory."""
    shape, widths = _shape(images), _entries("--channels", channels, _count, "whole numbers from 1")
    sizes = _per_layer("--kernels", kernels, len(widths), _count, "whole numbers from 1")
    options = {
        "strides": _per_layer("--strides", strides, len(widths), _count, "whole numbers from 1"),
        "slopes": _per_layer("--slopes", slopes, len(widths), float, "numbers"),
        "pools": _per_layer("--pools", pools, len(widths), _pool, "none, max or avg"),
        "fill": _fill(fill),
    }
    options |= {"angles": angles, "flip": flip, "expand": expand, "interpolation": interpolation}
    options |= {"bound": bound, "groups": groups, "per_view": per_view}
    if json is not None:
        check_benchmark_path(json)

    from ..benchmarking import benchmark
    from ..benchmarking.workload import Workload
    from ..learn.training.devices import resolve_device

    workload = Workload(shape, widths, sizes, heads, options, input_gradient, dense)
    _check(workload)
    report = benchmark(
        *workload.build(resolve_device(device)),
        baselines=[name.strip() for name in baselines.split(",") if name],
        seconds=seconds,
        threads=threads,
        avx2=avx2,
        cuda_graphs=cuda_graphs,
    )
    typer.echo(report)
    if json is not None:
        report.save(json)


def _check(workload: "Workload") -> None:
    """Refuse a shape before anything of its size is made."""
    from ..benchmarking.memory import spare_bytes
    from ..ops.checks import check_last_map, check_shapes
    from ..ops.options import parse_options

    options = parse_options(len(workload.kernels), **workload.options)
    check_shapes(workload.shapes(), options)
    check_last_map(*workload.images[2:], options)
    if (size := 4 * sum(map(math.prod, workload.shapes()))) * _COPIES > spare_bytes():
        raise ValueError(f"the images and weights take {size / 1e9:.3g} GB, and {_COPIES} copies do not fit in memory")


def _count(text: str) -> int:
    return whole_number("an entry", int(text), 1)


def _pool(text: str) -> str | None:
    return {"none": None, "max": "max", "avg": "avg"}[text.lower()]


def _fill(text: str) -> Any:
    if text in ("edge", "reflect"):
        return text
    numbers = _entries("--fill", text, float, "edge, reflect, or numbers")
    return numbers[0] if len(numbers) == 1 else numbers


def _shape(text: str) -> tuple[int, int, int, int]:
    try:
        count, channels, height, width = map(_count, re.split("[xX×,]", text))
    except ValueError:
        expected = "four whole numbers from 1, for images, channels, rows and columns, such as 32x3x64x64"
        raise ValueError(f"--images must be {expected}; got {text!r}") from None
    return count, channels, height, width


def _entries(option: str, text: str, parse: Callable[[str], Entry], expected: str) -> tuple[Entry, ...]:
    try:
        return tuple(parse(entry.strip()) for entry in text.split(","))
    except (ValueError, KeyError):
        raise ValueError(f"{option} must be {expected}, with commas between them; got {text!r}") from None


def _per_layer(option: str, text: str, depth: int, parse: Callable[[str], Entry], expected: str) -> tuple[Entry, ...]:
    entries = _entries(option, text, parse, expected)
    if len(entries) not in (1, depth):
        raise ValueError(f"{option} must have one entry, or one for each of the {depth} layers; got {len(entries)}")
    return entries * (depth // len(entries))
