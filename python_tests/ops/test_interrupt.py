"""Ctrl-C stops a long call of the CPU kernels."""

import gc
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from op_cases import Case, assert_matches_reference, threads

from rotsym_ext.ops import library

ENDLESS = Case((1, 1, 1500, 1500), (64, 64), (15, 15), 1, {"angles": 4096})  # days of work


@contextmanager
def ctrl_c(handler=signal.default_int_handler):
    """Sends this process a SIGINT, soon after the block begins."""
    before, timer = signal.signal(signal.SIGINT, handler), threading.Timer(0.1, signal.raise_signal, [signal.SIGINT])
    gc.disable()  # a KeyboardInterrupt within a finaliser would be dropped
    timer.start()
    try:
        yield
    finally:
        timer.cancel(), timer.join()
        signal.signal(signal.SIGINT, before)
        gc.enable()


def endless_forward():
    inputs = ENDLESS.inputs()
    return lambda: ENDLESS.fused(*inputs)


def endless_backward():
    inputs = Case((1, 1, 1000, 1000), (16,) * 4, (127,) * 4, 1).inputs()
    options = [0.0] * 4096, False, False, 0.0, 0, [1] * 4, 1, True
    indices = torch.full((1, 4096, 1, 3), 500)
    indices[0, :, 0, 0] = torch.arange(4096)
    return lambda: library.FUSED_BACKWARD(torch.ones(1, 4096, 1), indices, inputs, [True] * len(inputs), *options)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("prepare", [endless_forward, endless_backward])
def test_ctrl_c_stops_a_call_and_the_next_is_right(prepare, count):
    call = prepare()
    with threads(count):
        with pytest.raises(KeyboardInterrupt), ctrl_c():
            call()
        assert_matches_reference(Case(), Case().inputs())


def test_a_handler_that_raises_nothing_lets_the_call_go_on():
    """The handler runs within the call, and may use the op itself."""
    small, seen = Case(), []

    def handler(*_):
        seen.append(small.fused(*small.inputs()).values)
        if len(seen) == 3:
            raise TimeoutError
        threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()

    call = endless_forward()
    with pytest.raises(TimeoutError), ctrl_c(handler):
        call()
    assert all(torch.equal(values, small.fused(*small.inputs()).values) for values in seen)


def test_other_threads_are_unharmed():
    case, call, stopped = Case((4, 3, 64, 64), (16, 16)), endless_forward(), threading.Event()
    inputs = case.inputs()

    def keep_calling():
        results = [case.fused(*inputs).values]
        while not stopped.is_set():
            results.append(case.fused(*inputs).values)
        return results

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(keep_calling)
        try:
            with pytest.raises(KeyboardInterrupt), ctrl_c():
                call()
        finally:
            stopped.set()
    expected = case.fused(*inputs).values
    assert all(torch.equal(values, expected) for values in other.result())
