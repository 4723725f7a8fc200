"""The choice of a device, on this machine and on made-up ones."""

import pytest
import torch

from rotsym_ext.learn.training import default_device, devices, resolve_device


@pytest.fixture
def machine(monkeypatch):
    """Pretends that there are some GPUs, and says for each whether torch's build holds code for it."""

    def forget():
        devices._failure.cache_clear()
        devices._warn_of_unusable_gpu.cache_clear()

    def install(*works):
        def ones(*shape, device):
            if not works[device.index or 0]:
                raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nMore advice")
            return torch.full(shape, 1.0)

        forget()
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(works))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(works))
        monkeypatch.setattr(torch, "ones", ones)

    yield install
    forget()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("works", "expected"), [((), "cpu"), ((True, False), "cuda"), ((False, True), "cuda:1")])
def test_the_default_is_a_device_that_works(machine, works, expected):
    machine(*works)
    assert default_device() == resolve_device(None) == torch.device(expected)


def test_a_gpu_that_torch_cannot_run_on_is_passed_over_with_one_warning(machine, recwarn):
    machine(False)
    assert default_device() == default_device() == torch.device("cpu")
    assert ["no kernel image" in str(warning.message) for warning in recwarn] == [True]


@pytest.mark.parametrize(
    ("name", "cause"),
    [("gpu", "not the name"), ("", "not the name"), (1.5, "not the name"), ("cuda:2", "not among"), ("cuda", "kernel")],
)
def test_a_bad_device_is_named_with_those_that_work(machine, name, cause):
    machine(False, True)
    with pytest.raises(ValueError, match=f"^device '{name}' .*{cause}.*; available: cpu, cuda:1$"):
        resolve_device(name)


@pytest.mark.parametrize("name", ["meta", "xla", "hpu", "vulkan"])
def test_other_backends_that_cannot_compute(name):
    with pytest.raises(ValueError, match=f"^device '{name}' cannot be used .*; available: cpu"):
        resolve_device(name)


def test_a_working_device_is_returned(device):
    assert resolve_device(device) == resolve_device(str(device)) == device
