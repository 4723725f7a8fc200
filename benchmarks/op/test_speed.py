"""The named workloads, fused and by each baseline."""

import pytest
from workloads import WORKLOADS

from rotsym_ext.benchmarking.settings import Settings


@pytest.mark.parametrize("name", WORKLOADS)
def test_speed(pytestconfig, worker, reports, device, baselines, name, scale):
    settings = Settings(baselines, seconds=pytestconfig.getoption("seconds"), cuda_graphs=device == "cuda")
    report = reports[name + f" ×{scale}" * (scale > 1)] = worker.measure(
        *WORKLOADS[name].build(device, scale), settings
    )
    assert report.failures() == []
