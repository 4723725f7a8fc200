"""`rotsym demo`."""

from pathlib import Path
from typing import Annotated

import typer

from .parameters import Device

app = typer.Typer()


@app.command()
def demo(
    mnist: Annotated[
        Path | None, typer.Option(help="Tell rotated 4 from 9: a folder of MNIST's idx files, or MNIST-rot's zip file.")
    ] = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The picture to write.")] = Path("rotsym-demo.png"),
    epochs: Annotated[int | None, typer.Option(min=1, help="In place of the study's number.")] = None,
    seed: Annotated[int, typer.Option(min=0, help="Decides the images and the starting weights.")] = 0,
    device: Device = None,
) -> None:
    """Train the paper's F4 on generated squares, and draw its evidence."""
    from ..studies.demo import run_demo

    result = run_demo(output, mnist, seed=seed, epochs=epochs, device=device)
    typer.echo(
        f"Data        {result.data}\n"
        f"Training    F4 on {result.train_images} images, {result.train_seconds:.1f} s on {result.device}\n"
        f"Test error  {result.error:.2%} on {result.test_images:,} images\n"
        f"Paper       {result.paper['median']:.2%} (median of 20 runs, IQR {result.paper['iqr']:.2%})\n"
        f"Picture     {output}"
    )
