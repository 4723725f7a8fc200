"""benchmarks/op/fit_cpu_cost.py, with the cost model's own estimates in place of timings."""

import importlib
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from op_cases import Case, multiplications

from rotsym_ext import _native


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks/op")
    module = importlib.import_module("fit_cpu_cost")
    monkeypatch.setattr(module, "median_seconds", lambda step, device, budget: 1.0)
    return module


def test_the_header_lists_the_coefficients_that_the_extension_takes(script):
    declared = script.DECLARATION.findall(script.HEADER.read_text())
    assert [float(value) for _, value in declared] == _native.CPU_COEFFICIENTS


def test_a_refit_recovers_the_estimates_and_the_choices(script):
    rng, costs, passes = random.Random(0), _native.CpuCostSamples(), []
    for shape in range(60):
        timings = script.time_passes(script.random_workload(rng, 3e7), torch.float32, costs)
        passes += [(shape, backward) for backward, _ in timings]
    truth = np.array(_native.CPU_COEFFICIENTS)
    seconds = 1e-10 * np.array(costs.costs(truth.tolist()))
    samples = [script.Sample("one machine", *key, time) for key, time in zip(passes, seconds, strict=True)]
    estimate = script.in_seconds(costs, samples)
    assert "chooses the fastest in 100%" in script.quality(samples, estimate(truth), backward=False)

    start = truth * np.random.default_rng(0).choice([0.5, 2], len(truth))
    fitted = script.refit(estimate, seconds, start).values
    assert np.median(np.abs(estimate(start) / seconds - 1)) > 0.05
    assert np.median(np.abs(estimate(fitted) / seconds - 1)) < 0.01
    assert "within 10% of it in 100%" in script.quality(samples, estimate(fitted), backward=True)


def test_the_algorithm_can_be_forced_either_way():
    case, counts = Case((2, 8, 24, 24), (8,), (5,), 1, {"angles": [0.0], "expand": False}), {}
    try:
        for name in ("direct", "winograd"):
            _native.override_cpu(
                _native.Layout.one_lane, _native.BackwardTiles.cheapest, getattr(_native.Algorithm, name)
            )
            counts[name] = multiplications(case, case.inputs(torch.float64))
    finally:
        _native.override_cpu(_native.Layout.cheapest, _native.BackwardTiles.cheapest, _native.Algorithm.cheapest)
    assert counts["winograd"] < 0.6 * counts["direct"]
