"""Seeded inputs that strain the rounding of the op, and a float64 model of what rounding they allow."""

import math
import random

import torch
import torch.nn.functional as F
from op_cases import Case

from rotsym_ext.ops import reference
from rotsym_ext.ops.checks import split_inputs
from rotsym_ext.ops.options import LayerOptions, layer_options, parse_options

MARKERS = [-99.0, -999.0, -9999.0, 65535.0, -(2.0**31), -1e30, 1e12]


def _ground(rng, image):
    """One of the kinds of image, from Gaussian noise."""
    kind = rng.choice(["noise", "sparse", "counts", "offset", "flat", "blocks", "object"])
    if kind == "sparse":
        return (image > 2.2) * 2.0
    if kind == "counts":
        return image.round()
    if kind == "offset":
        return rng.choice([100, 30000, -1e6]) + 3 * image
    if kind == "flat":
        return torch.full_like(image, rng.choice([0, 0.7, 255]))
    if kind == "blocks":
        blocks = image.repeat_interleave(9, 1).repeat_interleave(13, 2)
        return blocks[:, : image.shape[1], : image.shape[2]] + rng.choice([0, 1000])
    if kind == "object":
        return F.pad(image[:, 7:-7, 7:-7], (7, 7, 7, 7))
    return image


def _mark(rng, image):
    """Puts no-data markers in a strip, in most of the image or in one pixel, of one channel or of all."""
    row, col = rng.randrange(image.shape[1]), rng.randrange(image.shape[2])
    place = rng.choice([(slice(None), slice(6)), (slice(None), slice(-9)), (slice(row, None), slice(col)), (row, col)])
    image[(rng.choice([0, slice(None)]), *place)] = rng.choice(MARKERS)


def straining_case(seed, dtype, pooled=False):
    """A case, and its inputs. If `pooled`, it has slopes and pools in place of strides."""
    rng = random.Random(seed)
    depth, side = rng.choice([1, 2, 2, 3]), rng.randint(16, 30)
    options = {
        "angles": rng.choice([1, 2, 3]),
        "expand": rng.random() < 0.4,
        "fill": rng.choice([0.0, "edge", "edge", -9999.0 if seed % 5 == 0 else 0.0]),
        "bound": rng.choice([0, 1]),
        "strides": [rng.choice([1, 1, 1, 2]) for _ in range(depth)],
        "per_view": rng.random() < 0.4,
    }
    if pooled:
        options["slopes"] = [rng.choice([0, 0, 0.01, 0.25, 1]) for _ in range(depth)]
        options["pools"] = [rng.choice([None, None, "max", "avg"]) for _ in range(depth)]
        options |= {"strides": [1] * depth, "bound": 0}
    if side <= 2 * math.prod(options["strides"]):
        options["bound"] = 0
    channels = tuple(rng.choice([2, 4, 7, 16]) for _ in range(depth))
    kernels = tuple(rng.choice([2, 3, 3, 4, 5, 7]) for _ in range(depth))
    shape = (rng.choice([1, 2, 5]), rng.choice([1, 1, 3]), side, side + rng.choice([0, 5]))
    identity = rng.random() < 0.2
    case = Case(shape, channels, kernels, channels[-1] if identity else rng.choice([1, 4]), options, seed)
    images, weights, biases, readout = split_inputs(case.inputs(torch.float64))

    # Either every image is of one kind, or one is and the others are plain noise.
    kind = rng.random()
    for image in images if rng.random() < 0.6 else images[-1:]:
        image.copy_(_ground(random.Random(kind), image))
        if kind < 0.5:
            _mark(rng, image)
    for weight, bias in zip(weights, biases, strict=True):
        kind = rng.choice(["any", "any", "positive", "some positive", "round", "loud channel", "scaled"])
        if kind in ("positive", "some positive"):
            weight[:: 1 if kind == "positive" else 2].abs_()
        elif kind == "round":
            weight.copy_((weight / weight.std()).round()), bias.copy_((4 * bias).round())
        elif kind == "loud channel":
            weight[0] = weight[0].abs() * rng.choice([1e2, 1e5])
        elif kind == "scaled":
            weight *= rng.choice([1e-9, 1e-3, 1e3])
        bias *= rng.choice([1, 1, 1, 1, 0, 1e-9, 1e4])
    inputs = [images, *weights, *biases, torch.eye(channels[-1]) if identity else readout]
    return case, [x.to(dtype) for x in inputs]


def _pool(maps, squared, pool, slack):
    """The pooled maps, and their squared rounding."""
    if pool == "avg":
        return F.avg_pool2d(maps, 2), F.avg_pool2d(squared + maps.detach() ** 2, 2)
    with torch.no_grad():
        windows, squared = maps.unfold(2, 2, 2).unfold(3, 2, 2).flatten(4), F.max_pool2d(squared, 2)
        best, place = windows.max(4, keepdim=True)
        close = (windows < best) & (windows >= best + slack * squared.sqrt()[..., None])
        place = torch.where(close.any(4, keepdim=True), close.byte().argmax(4, keepdim=True), place)
    return maps.unfold(2, 2, 2).unfold(3, 2, 2).flatten(4).gather(4, place)[..., 0], squared


def scores_and_rounding(case, inputs, slack=0.0):
    """Every score as (N, V, heads, rows, cols), and how far direct convolution rounds it, in epsilons.

    Each sum is rounded in proportion to its own terms, and a shut ReLU passes only its slope. A ReLU whose input is
    within `slack` times that of zero, but not zero, is taken as open, or as shut if `slack` is negative. A negative
    `slack` also lets a value that close to its window's maximum, but not equal to it, take the maximum's place.
    """
    images, weights, biases, readout = split_inputs(inputs)
    views = reference.rotate(images, **{name: case.options[name] for name in ("angles", "expand", "fill")})
    maps = views.flatten(0, 1)
    squared = torch.zeros_like(maps)

    def convolve(maps, weight, bias, stride):
        size = weight.shape[-1]
        return F.conv2d(F.pad(maps, ((size - 1) // 2, size // 2) * 2), weight, bias, stride)

    options = [*layer_options(parse_options(len(weights), **case.options)), LayerOptions(1, 1.0, None)]
    layers = zip([*weights, readout[..., None, None]], [*biases, None], options, strict=True)
    for weight, bias, (stride, slope, pool) in layers:
        with torch.no_grad():
            terms = weight[0].numel()
            squared = convolve(squared + terms * maps**2, weight**2, None if bias is None else terms * bias**2, stride)
        maps = convolve(maps, weight, bias, stride)
        live = (maps > -slack * squared.sqrt()) & (maps != 0)
        gain = torch.full_like(maps, slope).masked_fill(live, 1)
        maps, squared = maps * gain, squared * gain**2
        if pool:
            maps, squared = _pool(maps, squared, pool, slack)
    return maps.unflatten(0, views.shape[:2]), squared.sqrt().unflatten(0, views.shape[:2])
