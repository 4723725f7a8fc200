"""Uniform B-splines, which give both the frames their bands and the deformations their interpolation."""

import torch
from torch import Tensor


def spline_taps(position: Tensor, degree: int) -> tuple[Tensor, list[Tensor]]:
    """The `degree + 1` integer shifts of the centred B-spline that are not zero at each position.

    Returns the first such shift, and the values of that shift and of those after it. The values sum to 1.
    """
    position = position + (degree + 1) / 2
    cell = position.detach().floor()
    rest = position - cell
    values = [torch.ones_like(rest)]
    for order in range(1, degree + 1):
        raised = [torch.zeros_like(rest)]
        for tap, value in enumerate(values):
            rising = value * (rest + (order - 1 - tap)) / order
            raised[-1] = raised[-1] + value - rising
            raised.append(rising)
        values = raised
    return cell.long() - degree, values


def partition(position: Tensor, degree: int, count: int, *, periodic: bool, shifts_per_part: int = 1) -> Tensor:
    """A partition of unity into `count` parts, of shape `(count, *position.shape)`.

    Part k is the sum of `shifts_per_part` shifts of the B-spline, from k * shifts_per_part on. Shifts beyond either
    end wrap around if `periodic`, and otherwise join the nearest part.
    """
    # The box of degree 0 is 1/2 on its edges, which is the mean of the values just either side.
    nudges = (-1e-9, 1e-9) if degree == 0 else (0.0,)
    parts = position.new_zeros(count, *position.shape)
    for nudge in nudges:
        first, values = spline_taps(position + nudge, degree)
        for tap, value in enumerate(values):
            part = (first + tap) // shifts_per_part
            part = part % count if periodic else part.clamp(0, count - 1)
            parts.scatter_add_(0, part[None], value[None] / len(nudges))
    return parts.clamp_(0, 1)


def spline(position: Tensor, degree: int) -> Tensor:
    """The centred B-spline."""
    inside = position.abs() <= (degree + 1) / 2
    values = torch.zeros_like(position)
    values[inside] = partition(position[inside] + 1, degree, 3, periodic=False)[1]
    return values
