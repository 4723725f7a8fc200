"""`rotsym info`."""

import typer

app = typer.Typer()


@app.command()
def info() -> None:
    """Show how the kernels were built and what they will run on."""
    import torch

    from ..ops import build_info

    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    facts = {**build_info(), "torch": torch.__version__, "threads": torch.get_num_threads(), "gpus": gpus}
    width = max(map(len, facts))
    for name, value in facts.items():
        text = ", ".join(map(str, value)) if isinstance(value, list | tuple) else value
        typer.echo(f"{name:{width}}  {'none' if text in ('', None) else text}")
