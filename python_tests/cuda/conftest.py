import pytest
import torch
from emulation import Emulator, build, overrides_of

from rotsym_ext.ops.backends.gpu import Gpu, gpu_at


@pytest.fixture(scope="session")
def emulator():
    return Emulator(build())


class Real:
    device = "cuda"

    def gpu(self, cudnn=False, shared_bytes=None, **overrides):
        found = gpu_at(torch.cuda.current_device())
        if overrides.get("tensor_cores") and not found.info.tensor_cores:
            pytest.skip("needs TF32")
        card = found.kernels.DeviceInfo(2, shared_bytes, found.info.tensor_cores) if shared_bytes else found.info
        return Gpu(found.kernels, card, overrides_of(found.kernels, **overrides), cudnn)


@pytest.fixture(params=["emulated", "emulated-reversed", "on-gpu"])
def machine(request):
    if request.param != "on-gpu":
        emulator = request.getfixturevalue("emulator")
        emulator.reverse(request.param == "emulated-reversed")
    elif not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield Real() if request.param == "on-gpu" else emulator
