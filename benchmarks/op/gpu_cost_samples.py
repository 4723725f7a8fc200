"""Random calls of the CUDA kernels under forced schedules, with their timings, for fit_gpu_cost.py."""

import dataclasses
import functools
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from workloads import Workload, random_workload

from rotsym_ext.benchmarking.timing import as_graph, median_seconds
from rotsym_ext.ops.backends import cuda
from rotsym_ext.ops.backends.gpu import Gpu
from rotsym_ext.ops.options import Options, parse_options
from rotsym_ext.ops.plan import checked_plan

MOST_CYCLES = 1e8  # a schedule estimated to be slower is not worth timing
CALLS = 10  # in one timing, which spreads the cost of starting and awaiting them
DTYPES = [torch.float32] * 4 + [torch.float64]


class Sample(NamedTuple):
    workload: Workload
    dtype: torch.dtype
    tf32: bool
    gpu: Gpu  # with the overrides that force `schedule`
    plan: Any
    backward: bool
    schedule: Any  # None on the cuDNN route

    @property
    def route(self) -> str:
        if self.schedule is None:
            return "cuDNN"
        return f"{'MMA' if self.schedule.tensor_cores else 'FMA'} {'backward' if self.backward else 'forward'}"


def options_of(workload: Workload) -> Options:
    return parse_options(len(workload.kernels), **workload.options)


def request_of(sample: Sample) -> Any:
    gpu, doubles = sample.gpu, sample.dtype is torch.float64
    return gpu.kernels.Request(gpu.info, sample.workload.images[0], doubles, sample.tf32, gpu.overrides)


def _forced(rng: random.Random, through_cudnn: Sample) -> Sample | None:
    """The same call on the fused kernels, under a random schedule; None if that does not fit."""
    gpu, doubles, backward = through_cudnn.gpu, through_cudnn.dtype is torch.float64, rng.random() < 0.5
    kernels = gpu.kernels
    overrides = kernels.Overrides(
        tile_shape=(int(2 ** rng.uniform(1, 6)), int(2 ** rng.uniform(1, 6))),
        threads=rng.choice([32, 64, 128, 256] if doubles else [32, 64, 128, 256, 512]),
        tensor_cores=gpu.info.tensor_cores and not doubles and rng.random() < 0.5,
        by_winner=rng.random() < 0.6,
        storage=rng.choice(list(kernels.Storage.__members__.values())),
    )
    sample = through_cudnn._replace(gpu=dataclasses.replace(gpu, overrides=overrides, cudnn=False), backward=backward)
    try:
        schedule = (kernels.schedule_backward if backward else kernels.schedule_forward)(
            sample.plan, request_of(sample)
        )
    except ValueError:  # how the backward planner says that nothing fits
        return None
    return sample._replace(schedule=schedule) if schedule and schedule.cycles < MOST_CYCLES else None


def draw_samples(gpu: Gpu, shapes: int, schedules: int, seed: int, **limits: float) -> list[Sample]:
    """For each random shape, the cuDNN route and up to `schedules` others. `limits` go to `random_workload`."""
    rng, samples = random.Random(seed), []
    for _ in range(shapes):
        workload, dtype = random_workload(rng, **limits), rng.choice(DTYPES)
        with torch.device("meta"):
            plan = checked_plan(workload.inputs("meta"), options_of(workload))
        first = Sample(workload, dtype, rng.random() < 0.6, dataclasses.replace(gpu, cudnn=True), plan, False, None)
        samples += [first, *filter(None, [_forced(rng, first) for _ in range(schedules)])]
    return samples


def cost_samples(gpu: Gpu, samples: list[Sample]) -> Any:
    """An object whose `cycles(coefficients)` gives the planner's estimate for each sample."""
    costs = gpu.kernels.CostSamples()
    for sample in samples:
        if sample.schedule is None:
            costs.add_cudnn(sample.plan, request_of(sample))
        else:
            costs.add_schedule(sample.schedule)
    return costs


def make_call(sample: Sample, device: str) -> Callable[[], Tensor]:
    """The one pass that the sample's estimate is for."""
    inputs, options = sample.workload.inputs(device), options_of(sample.workload)
    needed, inputs = [x.requires_grad for x in inputs], [x.detach().to(sample.dtype) for x in inputs]
    forward = functools.partial(cuda.forward, sample.plan, inputs, options)
    if not sample.backward:
        return lambda: forward(sample.gpu)[0]
    values, indices = forward(dataclasses.replace(sample.gpu, cudnn=True))  # the forced tile may not fit forward
    grad = torch.ones_like(values)
    return lambda: cuda.backward(sample.plan, grad, indices, inputs, needed, options, sample.gpu)[-1]


def measure_seconds(sample: Sample) -> float:
    """The fused kernels replay a CUDA graph. cuDNN runs eagerly, since its estimate includes the time of Python."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=sample.tf32):
        call = make_call(sample, "cuda")

        def calls() -> Tensor:
            return [call() for _ in range(CALLS)][-1]

        return median_seconds(calls if sample.schedule is None else as_graph(calls), "cuda", budget=0.01) / CALLS
