"""benchmarks/op/fit_gpu_cost.py, with the cost model's own estimates plus noise in place of a GPU's timings."""

import importlib

import numpy as np
import pytest
from emulation import ROOT, EmulatedGpu


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks/op")
    return importlib.import_module("fit_gpu_cost")


@pytest.fixture
def h100(emulator):
    kernels = emulator.kernels
    return EmulatedGpu(kernels, kernels.DeviceInfo(132, 227 * 1024, True), kernels.Overrides())


def test_the_fit_recovers_the_coefficients(script, h100):
    rng, truth = np.random.default_rng(0), np.array(h100.kernels.COEFFICIENTS)
    samples = script.draw_samples(h100, 300, 12, seed=0)
    estimate = script.cost_samples(h100, samples).cycles
    exact = np.array(estimate(truth))
    assert all(s.schedule is None or s.schedule.cycles == cycles for s, cycles in zip(samples, exact, strict=True))

    cycles = exact * rng.lognormal(0, 0.02, len(exact))
    start = truth * rng.choice([1 / 1.5, 1.5], len(truth))
    fit = script.refit(estimate, cycles, start)
    errors = np.abs(np.log(fit.values / truth))
    assert np.median(errors) < 0.03
    assert (errors < 4 * fit.errors).all()
    assert np.mean(fit.errors < script.LOOSE) > 0.9
    assert np.abs(estimate(fit.values) / exact - 1).max() < 0.03
    assert len(script.error_table(samples, cycles, estimate(start), exact).splitlines()) == 1 + 5  # routes


def test_the_printed_header_is_the_sources_with_other_values(script, h100):
    current = script.declared(h100.kernels)
    values = np.array(list(current.values()))
    assert script.header_with(values) == script.HEADER.read_text()
    assert f"double launch = {current['launch'] * 2:.0f};" in script.header_with(2 * values)


def test_the_calls_to_time_run_on_every_route(script, h100):
    samples = script.draw_samples(h100, 3, 12, seed=0, multiplications=3e5)
    by_route = {sample.route: sample for sample in samples}
    assert len(by_route) == 5
    for sample in by_route.values():
        result = importlib.import_module("gpu_cost_samples").make_call(sample, "cpu")()
        assert result.isfinite().all() and result.any(), sample.route
