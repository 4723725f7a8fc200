"""Options of the op's benchmark, and its closing tables."""

import pytest
from common import baselines_in, start_worker

from rotsym_ext.benchmarking.report import SUMMARY_HEADING

REPORTS = {}  # by the name of the row
NOTES = []
DEFAULT_BASELINES = {"cpu": "compiled,openvino,onnxruntime", "cuda": "compiled"}


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", choices=list(DEFAULT_BASELINES))
    parser.addoption("--scales", default="1", help="multiples of each workload's batch, such as 1,32")
    parser.addoption("--baselines", help="those beside eager and channels-last; by default all that the device has")
    parser.addoption("--seconds", type=float, default=0.6, help="for each timing; 0 only fills the compiler's cache")
    parser.addoption("--avx2", action="store_true", help="hold every contender to AVX2")


def pytest_generate_tests(metafunc):
    if "scale" in metafunc.fixturenames:
        metafunc.parametrize("scale", [int(scale) for scale in metafunc.config.getoption("scales").split(",")])


@pytest.fixture(scope="session")
def device(pytestconfig):
    return pytestconfig.getoption("device")


@pytest.fixture(scope="session")
def baselines(pytestconfig, device):
    names = pytestconfig.getoption("baselines")
    return baselines_in(DEFAULT_BASELINES[device] if names is None else names, device)


@pytest.fixture(scope="session")
def worker(pytestconfig, baselines):
    with start_worker(pytestconfig.getoption("avx2"), baselines) as worker:
        yield worker


@pytest.fixture
def reports():
    return REPORTS


@pytest.fixture
def notes():
    return NOTES


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter):
    for name, report in REPORTS.items():
        terminalreporter.section(name)
        terminalreporter.line(str(report))
    terminalreporter.section("inference / forward plus backward")
    if REPORTS:
        terminalreporter.line(f"| workload | {' | '.join(SUMMARY_HEADING)} |\n|---|---|---|---|---|")
    for name, report in REPORTS.items():
        terminalreporter.line(f"| {name} | {' | '.join(report.summary())} |")
    for note in NOTES:
        terminalreporter.line(note)
