"""Where the kernels do not load, the reference runs, with one warning."""

import itertools
import types
import warnings

import pytest
import torch
from op_cases import Case, assert_matches_reference, random_case
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing import assert_close

import rotsym_ext as rs
from rotsym_ext import _native
from rotsym_ext.learn import Recipe, squared_error, train
from rotsym_ext.ops import backends, library
from rotsym_ext.ops.backends import cuda, fallback, gpu
from rotsym_ext.ops.options import as_arguments, parse_options

CASE = Case(options={"angles": 3, "fill": 0.5, "bound": 1, "per_view": True})


def forget():
    for cache in (backends.backend, backends._warn_once, gpu.gpu_at):
        cache.cache_clear()


@pytest.fixture(autouse=True)
def fresh():
    forget()
    yield
    forget()


@pytest.fixture
def cards(monkeypatch):
    """Makes up GPUs, each with the error that CUDA gives on loading the kernels, or None."""

    def install(*errors, architectures="sm_75 compute_90"):
        def query_device(index):
            if errors[index]:
                raise RuntimeError(errors[index])

        kernels = types.SimpleNamespace(query_device=query_device, Overrides=object)
        monkeypatch.setattr(_native, "cuda", kernels, raising=False)
        monkeypatch.setattr(_native, "cuda_architectures", architectures)
        monkeypatch.setattr(torch.cuda, "device", lambda index: torch.cuda._DeviceGuard(-1))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(errors))
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla V100")
        return [backends.backend(torch.device("cuda", index)) for index in range(len(errors))]

    return install


def test_each_card_gets_its_own_backend(cards, recwarn):
    assert cards("no kernel image", None, "no kernel image") == [fallback, cuda, fallback]
    (warning,) = recwarn
    assert all(part in str(warning.message) for part in ("Tesla V100", "no kernel image", "sm_75", "nvcc"))


@pytest.mark.skipif(not _native.cuda_architectures, reason="needs a build with CUDA kernels")
def test_an_error_of_the_real_runtime(monkeypatch):
    """There is no such GPU, or no driver at all."""
    monkeypatch.setattr(torch.cuda, "device", lambda index: torch.cuda._DeviceGuard(-1))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 100)
    monkeypatch.setattr(torch.cuda, "get_device_name", str)
    with pytest.warns(UserWarning, match="do not load on cuda:99 .CUDA failed in selecting the device"):
        assert not backends.has_kernels(torch.device("cuda", 99))


def test_a_build_without_cuda_kernels(cards):
    with pytest.warns(UserWarning, match="built without CUDA kernels.*ROTSYM_CUDA=on"):
        assert cards(None, architectures="") == [fallback]


def test_rocm_never_gets_nvidias_kernels(cards, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.warns(UserWarning, match="ROCm"):
        assert cards(None) == [fallback]


@pytest.mark.filterwarnings("error:rotsym_ext")
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_fake_tensors_need_no_gpu():
    shapes = [x.shape for x in CASE.inputs()]
    with FakeTensorMode():
        values, _ = CASE.fused(*[torch.empty(shape, device="cuda") for shape in shapes])
    assert (values.shape, values.device.type) == ((2, 3, 2), "cuda")


@pytest.fixture
def lose_kernels(monkeypatch):
    """From its call on, no device has kernels. By the test's end there has been exactly one warning."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")

        def lose():
            forget()
            monkeypatch.setattr(backends, "_obstacle", lambda device: "of this test")
            monkeypatch.setattr(backends, "KERNELS", dict.fromkeys(backends.KERNELS))

        yield lose
    assert sum("of this test" in str(warning.message) for warning in caught) == 1


class Both(torch.nn.Module):
    def forward(self, *inputs):
        return rs.rotate(inputs[0], 3, fill=2.0), *CASE.fused(*inputs)


def step(run, inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    turned, values, indices = run(*inputs)
    return turned, values, indices, torch.autograd.grad(turned.square().sum() + values.square().sum(), inputs)


@pytest.mark.parametrize("how", ["eager", "compiled", "exported before", "exported after"])
def test_programs_give_the_kernels_results(device, lose_kernels, how):
    inputs, program = tuple(CASE.inputs(torch.float64, device)), Both()
    expected = step(program, inputs)
    if how == "exported before":
        program = torch.export.export(program, inputs).module()
    lose_kernels()
    if how == "exported after":
        program = torch.export.export(program, inputs, strict=True).module()
        assert {library.FUSED, library.ROTATE} <= {node.target for node in program.graph.nodes}
    elif how == "compiled":
        program = torch.compile(program, fullgraph=True, backend="aot_eager")
    assert_close(step(program, inputs), expected)
    torch.compiler.reset()


class Registered(Case):
    def fused(self, *inputs):
        return library.FUSED(inputs, *as_arguments(parse_options(len(self.kernels), **self.options)))


def test_the_registered_op_with_any_options(device, lose_kernels, examples):
    lose_kernels()
    for seed in examples(10):
        case = Registered(**vars(random_case(seed, 1e6)))
        assert_matches_reference(case, case.inputs(device=device))


def test_the_registered_ops_in_every_mode(device, lose_kernels):
    views, options = ([0.0, 30.0], False, True, 1.0), ([0.0, 30.0], False, True, None, 0, [1, 1], 1, False)

    def results(batch, dtype, mode):
        with mode():
            inputs = Case((batch, 1, 5, 6)).inputs(dtype, device, integers=True)
            turned, (values, indices) = library.ROTATE(inputs[0], *views), library.FUSED(inputs, *options)
            grads = library.FUSED_BACKWARD(values.sign(), indices, inputs, [True, False] * 3, *options)
            return [turned, values, indices, *grads, library.ROTATE_BACKWARD(turned, 5, 6, *views)]

    modes = [torch.no_grad, torch.inference_mode, lambda: torch.autocast(device.type)]
    calls = list(itertools.product([0, 2], [torch.float32, torch.bfloat16], modes))
    expected = [results(*call) for call in calls]
    lose_kernels()
    got = [results(*call) for call in calls]
    assert_close(got, expected, rtol=0, atol=0)
    assert all(tensor.is_contiguous() for tensors in got for tensor in tensors)


def test_training(device, lose_kernels):
    def losses():
        model = rs.nn.MultiAngleCNN([3], [3], 1, 4, generator=torch.Generator().manual_seed(0)).to(device)
        return train(model, CASE.inputs()[0], torch.tensor([0, 1]), squared_error, Recipe(6))

    expected = losses()
    lose_kernels()
    assert_close(losses(), expected)
