"""Whether a call runs in chunks of views, and in which."""

import math
import os
import warnings
from itertools import chain, pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...ops.backends.cpu import ACTIVATION_BUDGET
from ...ops.options import Views, view_count
from ..views.calls import Block
from ..views.pooling import Pooling
from .profile import Profile
from .trials import Trials

CPU_BUDGET = 2**30
_CHUNKS_IN_BUDGET = 8  # so that many angles take no more memory than a few that just fit
# Bytes for each pixel of a view that few networks exceed: a U-Net of 64 channels saves about as many.
_GENEROUS_COST = 4096
# The multiplications for all views, past which a trial is repaid even within the budget.
_TRIAL_WORK = 2**26
# The pixels of all views, past which differentiating only the winners repays its second forward pass.
_WINNERS_PIXELS = 2**18


class Schedule(NamedTuple):
    """For each set of images, the blocks of its views. Recomputed chunks hold about `size` views."""

    blocks: list[list[Block]]
    recomputed: list[Block]  # empty if nothing is
    size: int
    profile: Profile


class Plan(NamedTuple):
    pooling: Pooling  # with the call in its best layout
    schedule: Schedule | None = None  # None is one run on all views
    has_batch_norm: bool = False  # in training mode, as far as a trial showed


def plan(module: nn.Module, pooling: Pooling, trials: Trials, budget: int | None) -> Plan:
    call = pooling.call
    images, views = call.images, view_count(call.views)
    count, pixels = images.shape[0] * views, math.prod(call.canvas())
    limit = budget or _default_budget(images.device)
    surely_fits = count * pixels * max(_GENEROUS_COST, 64 * images.shape[1]) <= limit
    if count < 4 or (surely_fits and count * pixels * _work_per_pixel(module) < _TRIAL_WORK):
        return Plan(pooling)
    if isinstance(profile := trials.profile(module, pooling), str):
        if budget is not None and not surely_fits:
            warnings.warn(f"the module runs on all views at once, whatever memory_budget, as {profile}", stacklevel=2)
        return Plan(pooling)
    if budget is None and profile.has_batch_norm:  # chunks would cost many passes
        limit = max(limit, _memory(images.device) // 2)
    passing, saved = max(1.0, 3 * pixels * profile.largest), pixels * profile.saved  # an input, an output, a workspace
    same_chunks = profile.has_batch_norm or profile.is_random  # in every pass
    few_winners = pooling.reduce == "max" and 3 * profile.outputs <= views and count * pixels >= _WINNERS_PIXELS
    few_winners = few_winners and profile.is_differentiated and not same_chunks

    def size_for(cost: float) -> int:
        return max(2, int(limit / _CHUNKS_IN_BUDGET / cost))  # one view alone would trip a module that calls squeeze()

    schedule, size = None, count
    capped = max(0, count * pixels * profile.saved_by_kernels - ACTIVATION_BUDGET)
    if count * (passing + saved) - capped > limit or few_winners:
        saves_little = pooling.reduce == "mean" and count * saved <= limit / _CHUNKS_IN_BUDGET
        recompute = profile.is_differentiated and (profile.has_batch_norm or not saves_little)
        smaller = size_for(passing + saved)
        size = smaller if same_chunks else size_for(passing)
        recomputed = chain.from_iterable(_blocks(len(images), call.views, smaller) if recompute else ())
        schedule = Schedule(_blocks(len(images), call.views, size), list(recomputed), smaller, profile)
    # Each run converts the weights to the views' layout, which small maps do not repay.
    repays = min(size, count) * passing >= profile.weight_bytes
    if profile.gains_channels_last and repays and not (schedule and profile.has_batch_norm):
        pooling = pooling._replace(call=call._replace(channels_last=True))
    return Plan(pooling, schedule, profile.has_batch_norm)


def _work_per_pixel(module: nn.Module) -> int:
    """Roughly, in multiplications. Even the narrowest convolution and its activation take as long as some hundred."""
    layers = (part for part in module.modules() if isinstance(part, nn.Conv2d))
    return sum(256 + layer.in_channels * layer.out_channels * math.prod(layer.kernel_size) for layer in layers)


def _default_budget(device: torch.device) -> int:
    return CPU_BUDGET if device.type == "cpu" else max(CPU_BUDGET, _memory(device) // 4)


def _memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _ranges(total: int, size: int, least: int) -> list[tuple[int, int]]:
    """Nearly equal parts of at most `size`, unless one would then be shorter than `least`."""
    parts = max(1, min(math.ceil(total / size), total // least))
    return list(pairwise(total * part // parts for part in range(parts + 1)))


def _blocks(images: int, views: Views, size: int) -> list[list[Block]]:
    """Whole images where they fit, so that their views are pooled at once."""
    count, angles = view_count(views), len(views.angles)
    if size >= count:
        return [[Block(slice(*part), 0, count)] for part in _ranges(images, size // count, 2 if count == 1 else 1)]
    ranges = _ranges(angles, size, 2)
    parts = [(side + start, stop - start) for side in range(0, count, angles) for start, stop in ranges]
    return [[Block(slice(image, image + 1), *part) for part in parts] for image in range(images)]


def winning_chunks(wins: Tensor, size: int) -> list[list[Block]]:
    """Chunks of just the views that an (N, V) mask marks."""
    if wins.sum() < 2:  # a view that did not win gets a gradient of zero
        wins = wins.clone()
        wins.view(-1)[:2] = True
    view, image = wins.T.nonzero().unbind(1)
    chunks = []
    for start, stop in _ranges(len(view), size, 2):
        present, counts = view[start:stop].unique_consecutive(return_counts=True)
        images = image[start:stop].split(counts.tolist())
        chunks.append([Block(some, first, 1) for some, first in zip(images, present.tolist(), strict=True)])
    return chunks
