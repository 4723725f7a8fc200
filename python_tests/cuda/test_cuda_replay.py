"""Training steps replayed as CUDA graphs, from several threads: with a stand-in for torch.cuda, and on a GPU."""

import contextlib
import copy
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from rotsym_ext.learn import Recipe, squared_error, train
from rotsym_ext.learn.training import cuda_graphs
from rotsym_ext.nn import MultiAngleCNN


class FakeCuda:
    """Keeps torch's rule that nothing else is captured or replayed during a capture."""

    def __init__(self):
        self.mode, self.capturing, self.captures = 0, False, 0
        self.Stream = self.current_stream = lambda *_: mock.Mock()
        self.device = self.stream = contextlib.nullcontext

    def get_sync_debug_mode(self):
        return self.mode

    def set_sync_debug_mode(self, mode):
        self.mode = 1 if mode == "warn" else mode

    def wait(self):
        assert not self.capturing
        if self.mode:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)

    def CUDAGraph(self):
        return mock.Mock(replay=self.replay)

    def replay(self):
        assert not self.capturing

    @contextlib.contextmanager
    def graph(self, graph, **options):
        assert not self.capturing
        self.capturing, self.captures = True, self.captures + 1
        yield
        self.capturing = False


@pytest.fixture
def gpu(monkeypatch):
    fake = FakeCuda()
    monkeypatch.setattr(cuda_graphs, "torch", mock.Mock(cuda=fake))
    return fake


def fit(step):
    with contextlib.closing(cuda_graphs.Replay(step, torch.Generator())) as run:
        for _ in range(8):
            run(torch.zeros(1))


def on_another_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def test_threads_capture_in_turn_and_leave_the_process_as_it_was(gpu):
    filters, start = list(warnings.filters), threading.Barrier(4)

    def work(_):
        start.wait()
        fit(lambda rows: time.sleep(0.002))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert (gpu.captures, gpu.mode, warnings.filters) == (4, 0, filters)


@pytest.mark.parametrize("mode", [0, 1])
def test_a_step_that_waits_is_not_captured(gpu, mode):
    gpu.mode = mode
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        fit(lambda rows: gpu.wait())
    assert (gpu.captures, gpu.mode, bool(caught)) == (0, mode, bool(mode))


def test_another_threads_waits_do_not_count_and_its_warnings_arrive(gpu):
    def other():
        if gpu.mode:
            gpu.wait()
            warnings.warn("its own", stacklevel=1)

    with pytest.warns(UserWarning) as caught:
        fit(lambda rows: on_another_thread(other))
    assert (gpu.captures, [str(warning.message) for warning in caught]) == (1, ["its own"])


@pytest.mark.filterwarnings("ignore:called a synchronizing")
def test_a_wait_is_noticed_although_another_thread_restores_its_filters(gpu):
    filters, others = list(warnings.filters), contextlib.ExitStack()
    others.enter_context(warnings.catch_warnings())

    def step(rows):
        if gpu.mode:
            on_another_thread(others.close)
        gpu.wait()

    fit(step)
    assert (gpu.captures, warnings.filters) == (0, filters)


def test_threads_that_train_at_once_get_the_results_of_each_alone(device):
    generator = torch.Generator().manual_seed(0)
    model = MultiAngleCNN([3, 3], [3, 3], 1, 8, generator=generator).to(device)
    images, labels = torch.rand(8, 1, 8, 8, generator=generator), torch.arange(8) % 2

    def losses(seed):
        return train(copy.deepcopy(model), images, labels, squared_error, Recipe(10, 4), seed=seed, label=None)

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(losses, range(8)))
    torch.testing.assert_close(together, [losses(seed) for seed in range(8)], rtol=0, atol=0)
