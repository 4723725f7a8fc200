"""Whether a network is invariant, or equivariant, to rotation: its error against the angle."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..files import StrPath
from ..ops.checks import check_images_to_measure
from ..outputs import check_figure_path
from .movement import Movement, in_batches, turned, whole_turn

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class InvarianceReport:
    """Errors relative to the outputs' root-mean-square norm, for each angle in degrees and for the mirror image.

    `between_images` is the same measure between the outputs of two different images: an error near it leaves nothing of
    what the module tells apart. A label is the largest entry along the output's dimension 1.
    """

    images: int
    rotations: list[Movement]
    mirror: Movement
    between_images: float | None

    @property
    def angles(self) -> list[float]:
        return [movement.amount for movement in self.rotations]

    @property
    def errors(self) -> list[float]:
        """The mean over the images, at each of `angles`."""
        return [movement.mean for movement in self.rotations]

    def plot(self, path: StrPath | None = None) -> "Figure":
        """The error against the angle, saved to `path` if there is one: PNG, JPEG, PDF or SVG."""
        from .figures import save_figure
        from .stability_plot import invariance_figure

        figure = invariance_figure(self)
        if path is not None:
            check_figure_path(path)
            save_figure(figure, path)
        return figure

    def __repr__(self) -> str:
        kinds = {
            "quarter turns": [each for each in self.rotations if each.amount % 90 == 0 and each.amount % 360],
            "other angles": [each for each in self.rotations if each.amount % 90],
            "mirror": [self.mirror],
        }
        lines = [f"{f'Relative error, {self.images} image(s)':<30}{'mean':>9}{'largest':>10}{'labels changed':>16}"]
        for name, movements in kinds.items():
            if movements:
                table = torch.tensor(movements, dtype=torch.float64)
                lines.append(
                    f"{name:<30}{table[:, 1].mean():>9.1e}{table[:, 2].max():>10.1e}{table[:, 3].mean():>16.1%}"
                )
        if self.between_images is not None:
            lines.append(f"{'between different images':<30}{self.between_images:>9.1e}")
        return "\n".join(lines)


@torch.no_grad()
def measure_invariance(
    module: Callable[[Tensor], Any], images: Tensor, dense: bool = False, *, angles: int = 24, disc: bool = False
) -> InvarianceReport:
    """Turn (N, C, H, W) images through `angles` equal steps, and compare the module's outputs with those at 0°.

    Args:
        module: any module, which runs in eval mode meanwhile, or any function of a batch. Of a tuple or a dict of
            outputs, the first tensor is measured.
        dense: the output is a map that should turn with the image. At other angles than quarter turns it is compared
            within its inscribed circle, which no turn crops.
        disc: first fade each image to its mean outside its inscribed circle, so that no turn changes what is in view.
    """
    check_images_to_measure(images)
    if disc:
        images = images.mean((2, 3), keepdim=True).lerp(images, _disc(images).to(images.dtype))

    with _in_eval_mode(module):
        batches = in_batches(images)
        before = [_output(module, batch.clone(), dense) for batch in batches]
        scale = float(torch.cat([_norms(each) for each in before]).square().mean().sqrt()) or 1.0

        def measure(amount: float, move: Callable[[Tensor], Tensor], oblique: bool = False) -> Movement:
            changes, relabelled = [], []
            for batch, expected in zip(batches, before, strict=True):
                found, expected = _output(module, move(batch), dense), move(expected) if dense else expected
                if found.shape != expected.shape:
                    shapes = f"{tuple(found.shape)} for the moved images, where {tuple(expected.shape)} was expected"
                    raise ValueError(f"the module's output has shape {shapes}")
                if dense and oblique:
                    inside = _disc(found) > 0
                    found, expected = found[..., inside], expected[..., inside]
                changes.append(_norms(found - expected) / scale)
                relabelled.append((found.argmax(1) != expected.argmax(1)).reshape(len(batch), -1).float().mean(1))
            return Movement.of(amount, torch.cat(changes).cpu().numpy(), torch.cat(relabelled).cpu().numpy())

        rotations = whole_turn(lambda angle: measure(angle, lambda x: turned(x, angle), angle % 90 != 0), angles)
        mirror = measure(0.0, lambda x: x.flip(-1))
    outputs = torch.cat(before)
    # The mean square distance between two of the outputs is twice their variance.
    between = float((2 * outputs.var(0).mean()).sqrt()) / scale if len(images) > 1 else None
    return InvarianceReport(len(images), rotations, mirror, between)


@contextmanager
def _in_eval_mode(module: Any) -> Iterator[None]:
    """Dropout would count as error, and batch norm would learn the turned images."""
    modes = {part: part.training for part in module.modules()} if isinstance(module, nn.Module) else {}
    if any(modes.values()):
        module.eval()
    try:
        yield
    finally:
        for part, training in modes.items():  # parents come first, and set their children
            if part.training != training:
                part.train(training)


def _first_tensor(output: Any) -> Tensor | None:
    if isinstance(output, Mapping):
        output = list(output.values())
    if isinstance(output, (list, tuple)):
        return next((found for found in map(_first_tensor, output) if found is not None), None)
    return output if isinstance(output, Tensor) and output.ndim else None


def _output(module: Callable[[Tensor], Any], batch: Tensor, dense: bool) -> Tensor:
    """(N, K, rows, cols) if `dense`, and otherwise (N, K, ...), in at least float32."""
    result = module(batch)
    output = _first_tensor(result)
    if output is None:
        raise TypeError(f"the module must return a tensor, or a tuple or dict with one, got {type(result).__name__}")
    shape = tuple(output.shape)
    if len(output) != len(batch):
        raise ValueError(f"the module's output must have a row for each of {len(batch)} images, got shape {shape}")
    if dense and output.ndim not in (3, 4):
        raise ValueError(
            f"with dense=True the output must be a map, (N, K, rows, cols) or (N, rows, cols), got {shape}"
        )
    if not dense and output.ndim == 4 and min(shape[2:]) > 1:
        raise ValueError(f"the output of shape {shape} is a map, which should turn with the image: pass dense=True")
    if output.ndim == (3 if dense else 1):
        output = output[:, None]
    return output.to(torch.promote_types(output.dtype, torch.float32), copy=True)


def _norms(outputs: Tensor) -> Tensor:
    """Each image's root mean square."""
    return outputs.flatten(1).square().mean(1).sqrt()


def _disc(maps: Tensor) -> Tensor:
    """(rows, cols), which is 1 within the inscribed circle and falls smoothly to 0 at it."""
    rows, cols = (torch.arange(size, device=maps.device) - (size - 1) / 2 for size in maps.shape[2:])
    radius = min(maps.shape[2:]) / 2
    depth = (radius - torch.hypot(rows[:, None], cols)) / (radius / 4)
    return (torch.pi / 2 * depth.clamp(0, 1)).sin().square()
