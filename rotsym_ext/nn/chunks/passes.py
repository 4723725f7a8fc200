"""Running a module on chunks of views and merging their shares, and recomputing them for the backward pass."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ...ops.options import view_count
from ..nested import leaves, map_leaves, with_leaves
from ..views.calls import Block
from ..views.fusion import run_module
from ..views.pooling import Pooling, Share
from .batch_norm import Reached, Statistics, with_statistics
from .randomness import seeded
from .replicas import aliases, replicate, weights_of
from .schedule import Schedule, winning_chunks


def run_in_chunks(module: nn.Module, pooling: Pooling, schedule: Schedule) -> Any:
    job = _Job(pooling, schedule)
    if schedule.recomputed:
        results = _Recomputed.apply(job, module, *pooling.call.tensors(), *weights_of(module))
    else:
        results = job.forward(module, pooling)
    return with_leaves(job.form, results)


class _Job:
    """One call's passes over its chunks. Each pass draws the same random numbers, under the same autocast."""

    def __init__(self, pooling: Pooling, schedule: Schedule) -> None:
        self.pooling, self.schedule = pooling, schedule
        self.device = pooling.call.images.device
        self.seed = int(torch.randint(2**62, (), device="cpu")) if schedule.profile.is_random else None
        kind = self.device.type
        is_cast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        self.autocast = torch.get_autocast_dtype(kind) if is_cast else None
        self.form: Any = None  # the module's output, with empty tensors
        self.results: list[Share] = []
        self.statistics: list[Statistics] = []

    def forward(self, module: nn.Module, pooling: Pooling) -> list[Tensor]:
        """Differentiable, at the price of saving every chunk's activations."""
        first_module, self.statistics = module, []
        if self.schedule.profile.has_batch_norm:  # the module itself runs once, and so counts one batch
            module = replicate(module, weights_of(module))
            while statistics := self._next_statistics(module, pooling):
                self.statistics.append(statistics)
        parts, number = [], 0
        for blocks in self.schedule.blocks:
            merged: list[Share] = []
            for block in blocks:
                shares = self._shares(module if number else first_module, pooling, [block], number, number == 0)[0]
                shares = [share._replace(values=_precise(share.values)) for share in shares]
                merged = list(map(pooling.merge, merged, shares)) if merged else shares
                number += 1
            parts.append(merged)
        results = [_joined(shares) for shares in zip(*parts, strict=True)]
        # Only log-mean-exp needs its values again, and the caller may change them in place.
        kept = slice(None) if pooling.reduce == "logmeanexp" else slice(0)
        self.results = [Share(values.detach()[kept].clone(), winners) for values, winners in results]
        return [
            result.values.to(like.dtype).contiguous() for result, like in zip(results, leaves(self.form), strict=True)
        ]

    def backward(
        self, module: nn.Module, pooling: Pooling, grads: Sequence[Tensor | None], inputs: list[Tensor]
    ) -> list[Tensor | None]:
        """The gradients of `inputs`, which are leaves of the module and the call."""
        self.statistics = [Statistics(s.count, s.mean.detach(), s.variance.detach()) for s in self.statistics]
        for layer in reversed(self.statistics):
            moments = layer.mean, layer.variance = aliases([layer.mean, layer.variance])
            totals = self._gradients(module, pooling, grads, [moment.requires_grad_() for moment in moments])
            layer.mean, layer.variance = layer.mean.detach(), layer.variance.detach()
            layer.grads = () if None in totals else totals  # type: ignore[assignment]
        return self._gradients(module, pooling, grads, inputs)

    def _next_statistics(self, module: nn.Module, pooling: Pooling) -> Statistics | None:
        """Of the first batch norm that has none yet."""
        total = None
        for number, block in enumerate(chain.from_iterable(self.schedule.blocks)):
            try:
                self._run(module, pooling, [block], number)
            except Reached as reached:
                total = reached.statistics if total is None else total + reached.statistics
            else:
                return None
        return total

    def _run(self, module: nn.Module, pooling: Pooling, chunk: list[Block], number: int, update: bool = False) -> Any:
        with ExitStack() as stack:
            stack.enter_context(seeded(self.device, None if self.seed is None else self.seed + number))
            if self.autocast is not None:  # a weight cast without a gradient must not be served to a later pass
                stack.enter_context(torch.autocast(self.device.type, self.autocast, cache_enabled=False))
            if self.schedule.profile.has_batch_norm:
                stack.enter_context(with_statistics(self.statistics, update))
            return run_module(module, pooling.call, chunk)

    def _shares(
        self, module: nn.Module, pooling: Pooling, chunk: list[Block], number: int, update: bool = False
    ) -> list[list[Share]]:
        """For each block, each output's share."""
        output = self._run(module, pooling, chunk, number, update)
        rows = [len(pooling.call.images[block.images, :0]) * block.views for block in chunk]
        pooling.check(output, sum(rows))
        if self.form is None:
            self.form = map_leaves(lambda member: member.new_empty(0), output)
        parts = [member.split(rows) if len(rows) > 1 else [member] for member in leaves(output)]
        return [
            [pooling.share(part[index].unflatten(0, (rows[index] // views, views)), first) for part in parts]
            for index, (_, first, views) in enumerate(chunk)
        ]

    def _gradients(
        self, module: nn.Module, pooling: Pooling, grads: Sequence[Tensor | None], inputs: list[Tensor]
    ) -> list[Tensor | None]:
        totals: list[Tensor | None] = [None] * len(inputs)
        for number, chunk in self._differentiated_chunks(grads):
            roots, seeds = [], []
            for block, shares in zip(chunk, self._shares(module, pooling, chunk, number), strict=True):
                for share, result, grad in zip(shares, self.results, grads, strict=True):
                    if grad is not None and share.values.requires_grad:
                        roots.append(share.values)
                        seeds.append(pooling.gradient(share, _rows(result, block), grad[block.images]))
            for index, part in enumerate(torch.autograd.grad(roots, inputs, seeds, allow_unused=True) if roots else ()):
                if part is not None:
                    total = totals[index]
                    totals[index] = _precise(part) if total is None else total + part
        return totals

    def _differentiated_chunks(self, grads: Sequence[Tensor | None]) -> Iterator[tuple[int, list[Block]]]:
        """Under a maximum only the winners have gradients, unless batch norm ties the views together."""
        chunks = enumerate([block] for block in self.schedule.recomputed)
        if self.pooling.reduce != "max" or self.statistics:
            return chunks
        images = self.pooling.call.images
        wins = images.new_zeros(images.shape[0], view_count(self.pooling.call.views) + 1, dtype=torch.bool)
        for (_, winners), grad in zip(self.results, grads, strict=True):
            if winners is not None and grad is not None:  # the last column takes those with no gradient
                wins.scatter_(1, winners.where(grad != 0, wins.shape[1] - 1).reshape(len(wins), -1).long(), True)
        wins = wins[:, :-1].contiguous()
        if self.seed is None and not wins.all():  # other chunks would draw other random numbers
            return enumerate(winning_chunks(wins, self.schedule.size))
        return chunks


def _precise(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _joined(shares: Sequence[Share]) -> Share:
    winners = [share.winners for share in shares if share.winners is not None]
    return Share(torch.cat([share.values for share in shares]), torch.cat(winners) if winners else None)


def _rows(result: Share, block: Block) -> Share:
    values, winners = result
    return Share(values[block.images] if len(values) else values, None if winners is None else winners[block.images])


class _Recomputed(torch.autograd.Function):
    """Takes the call's tensors and the module's weights, and saves nothing else of any size."""

    @staticmethod
    def forward(ctx: Any, job: _Job, module: nn.Module, *tensors: Tensor) -> tuple[Tensor, ...]:
        # By the backward pass the module may be in another mode, or have other weights, as after `functional_call`.
        ctx.job, ctx.module = job, replicate(module, weights_of(module))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        return tuple(job.forward(module, job.pooling))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        job, needed, again = ctx.job, ctx.needs_input_grad[2:], torch.is_grad_enabled()
        with torch.enable_grad():
            tensors = [x.view_as(x) for x in ctx.saved_tensors] if again else aliases(ctx.saved_tensors)
            count = 1 + len(job.pooling.call.roles)
            pooling = job.pooling._replace(call=job.pooling.call.with_tensors(tensors[:count]))
            module = replicate(ctx.module, tensors[count:])
            inputs = [tensor for tensor, need in zip(tensors, needed, strict=True) if need]
            if again:  # a higher derivative needs the graph of all chunks
                results = zip(job.forward(module, pooling), grads, strict=True)
                pairs = [(result, grad) for result, grad in results if grad is not None and result.requires_grad]
                roots, seeds = zip(*pairs, strict=True)
                found = iter(torch.autograd.grad(roots, inputs, seeds, create_graph=True, allow_unused=True))
            else:
                found = iter(job.backward(module, pooling, grads, inputs))
        return None, None, *[next(found) if need else None for need in needed]
