"""Whether a call runs in chunks of views, and in which."""

import math
import os
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..ops.options import Views, view_count
from ..ops.torch_internals import has_global_hooks
from .calls import Block
from .pooling import Pooling
from .replicas import has_users_hooks, weights_of
from .trials import Profile, Trials, is_eager

CPU_BUDGET = 2**30
_CHUNKS_IN_BUDGET = 8  # so that many angles take no more memory than a few that just fit
# Bytes for each pixel of a view that few networks exceed: a U-Net of 64 channels saves about as many.
_GENEROUS_COST = 4096
# The pixels of all views, past which differentiating only the winners repays its second forward pass.
_WINNERS_PIXELS = 2**18


class Schedule(NamedTuple):
    """Chunks of about `size` views: for each set of images, the blocks of its views."""

    blocks: list[list[Block]]
    size: int
    recompute: bool
    profile: Profile


def plan_chunks(module: nn.Module, pooling: Pooling, trials: Trials, budget: int | None) -> Schedule | None:
    """None for one run on all views."""
    call = pooling.call
    images, views = call.images, view_count(call.views)
    if not is_eager(images):
        return None
    count, pixels = images.shape[0] * views, math.prod(call.canvas())
    limit = budget or _default_budget(images.device)
    may_skip_views = pooling.reduce == "max" and torch.is_grad_enabled() and count * pixels >= _WINNERS_PIXELS
    if count < 4 or (count * pixels * max(_GENEROUS_COST, 64 * images.shape[1]) <= limit and not may_skip_views):
        return None
    if has_global_hooks() or (profile := trials.profile(module, pooling)) is None:
        return None
    is_watched = profile.has_side_effects or has_users_hooks(module)
    if budget is None and (is_watched or profile.has_batch_norm):  # chunks would be seen, or would cost many passes
        limit = max(limit, _memory(images.device) // 2)
    differentiated = torch.is_grad_enabled() and any(x.requires_grad for x in (*call.tensors(), *weights_of(module)))
    cost = max(1.0, pixels * (profile.saved + 3 * profile.largest))  # a layer's input, its output, and a workspace
    few_winners = may_skip_views and differentiated and 3 * profile.outputs <= views
    few_winners = few_winners and not (is_watched or profile.has_batch_norm or profile.is_random)
    if count * cost <= limit and not few_winners:
        return None
    size = max(2, int(limit / _CHUNKS_IN_BUDGET / cost))  # one view alone would trip a module that calls squeeze()
    saves_little = pooling.reduce == "mean" and count * pixels * profile.saved <= limit / _CHUNKS_IN_BUDGET
    recompute = differentiated and (profile.has_batch_norm or not saves_little)
    return Schedule(_blocks(images.shape[0], call.views, size), size, recompute, profile)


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
