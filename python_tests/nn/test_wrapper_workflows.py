"""The wrappers in what PyTorch users do with any module."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from wrapper_cases import Apply, UNet, assert_plain, loss_of, pictures, plain, ready, small_cnn, step

from rotsym_ext.nn import Equivariant, Invariant

pytestmark = pytest.mark.filterwarnings("ignore:the module runs on all views")
BUILDERS = {
    "mean": lambda **options: Invariant(small_cnn(), 6, **options),
    "maximum": lambda **options: Invariant(small_cnn(nn.AdaptiveMaxPool2d), 6, reduce="max", **options),
    "maps": lambda **options: Equivariant(ready(UNet(1)), 6, **options),
}
EACH_KIND = pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)
BOTH_BUDGETS = pytest.mark.parametrize("budget", [None, 1])


@EACH_KIND
@BOTH_BUDGETS
def test_copies_pickles_and_threads(build, budget):
    wrapper, images = build(memory_budget=budget), pictures()
    expected = wrapper(images)
    for twin in (copy.deepcopy(wrapper), pickle.loads(pickle.dumps(wrapper))):
        assert list(twin.state_dict()) == list(wrapper.module.state_dict())
        assert_plain(twin, images)
    with ThreadPoolExecutor(2) as pool:
        torch.testing.assert_close(list(pool.map(wrapper, [images] * 4)), [expected] * 4)


@EACH_KIND
@BOTH_BUDGETS
def test_on_each_device(build, budget, device):
    assert_plain(build(memory_budget=budget).to(device), pictures().to(device))


@EACH_KIND
def test_an_empty_batch_and_the_meta_device(build):
    shape = build()(pictures()).shape
    empty = build(memory_budget=1)(pictures(0, 3, 12, 12))
    empty.sum().backward()
    assert empty.shape == (0, *shape[1:])
    assert build().to("meta")(pictures().to("meta")).shape == shape


@BOTH_BUDGETS
@pytest.mark.parametrize("expand", [False, True])
def test_a_lazy_module_is_built_by_the_first_call(budget, expand):
    module = nn.Sequential(nn.LazyConv2d(2, 3, padding=1), nn.LazyBatchNorm2d(), nn.LazyConv2d(2, 1)).double().eval()
    wrapper = Equivariant(module, memory_budget=budget, expand=expand)
    assert "fused: nothing" in repr(wrapper)
    torch.testing.assert_close(wrapper(pictures()), plain(wrapper, module, pictures()))
    assert "fused: 0, 1, 2" in repr(wrapper)
    assert_plain(wrapper, pictures())


@EACH_KIND
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_is_the_modules_own(build, autocast):
    dtype = torch.float32 if autocast else torch.bfloat16
    wrapper, images = build().to(dtype), pictures().to(dtype)
    with torch.autocast("cpu", enabled=autocast):
        torch.testing.assert_close(wrapper(images), plain(wrapper, wrapper.module, images), rtol=0.02, atol=0.02)


@EACH_KIND
def test_compile_follows_the_mode_and_the_batch(build):
    torch.compiler.reset()
    graphs = []
    wrapper, twin = build(), build()
    compiled = torch.compile(wrapper, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)
    for batch, training in [(2, False), (3, False), (3, True)]:
        images = pictures(batch, 3, 12, 12)
        found, expected = step(compiled, wrapper.train(training), images), step(twin, twin.train(training), images)
        torch.testing.assert_close(found, expected)
    assert ("conv2d" in graphs[0]) == isinstance(wrapper, Equivariant)


def test_compile_with_keywords_and_a_dict():
    torch.compiler.reset()
    wrapper = Equivariant(Apply(lambda x: {"maps": x.sin(), "more": (x.mean((2, 3)), None)}))
    compiled = torch.compile(wrapper, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x=pictures()), wrapper(pictures()))


@EACH_KIND
@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_dynamic_batch(build, strict):
    wrapper = build()
    program = torch.export.export(wrapper, (pictures(),), dynamic_shapes=({0: torch.export.Dim("n")},), strict=strict)
    torch.testing.assert_close(program.module()(pictures(5, 3, 12, 12)), wrapper(pictures(5, 3, 12, 12)))


@pytest.mark.parametrize("name", ["mean", "maps"])
def test_onnx_with_a_dynamic_batch(name):
    pytest.importorskip("onnxruntime")
    wrapper, images = BUILDERS[name]().float(), pictures(3, 3, 12, 12).float()
    program = torch.onnx.export(wrapper, (images[:2],), dynamic_shapes=({0: "n"},), verbose=False)
    torch.testing.assert_close(program(images)[0], wrapper(images), rtol=1e-4, atol=1e-4)


@EACH_KIND
@BOTH_BUDGETS
def test_per_sample_gradients(build, budget):
    wrapper, images = build(memory_budget=budget), pictures()
    weights = dict(wrapper.named_parameters())

    def loss(weights, image):
        return loss_of(torch.func.functional_call(wrapper, weights, image[None]))

    found = torch.func.vmap(torch.func.grad(loss), (None, 0))(weights, images)
    expected = torch.autograd.grad(loss_of(plain(wrapper, wrapper.module, images[1:])), list(weights.values()))
    torch.testing.assert_close([grad[1] for grad in found.values()], list(expected))


@EACH_KIND
def test_double_backward_and_forward_mode(build):
    wrapper, results = build(), []
    for function in (wrapper, lambda x: plain(wrapper, wrapper.module, x)):
        weights, images = list(wrapper.parameters()), pictures()
        (slope,) = torch.autograd.grad(loss_of(function(images).sin()), weights[0], create_graph=True)
        tangent = torch.func.jvp(function, (images,), (images.cos(),))[1]
        results.append((torch.autograd.grad(slope.square().sum(), weights), tangent))
    torch.testing.assert_close(*results)


@BOTH_BUDGETS
def test_distributed_data_parallel(budget, tmp_path):
    wrapper, twin = BUILDERS["maximum"](memory_budget=budget), BUILDERS["maximum"]()
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        parallel = nn.parallel.DistributedDataParallel(wrapper)
        for _ in range(2):
            torch.testing.assert_close(step(parallel, wrapper, pictures()), step(twin, twin, pictures()))
        del parallel  # as the group's last owner it would wait, holding the GIL, for a thread that needs it
    finally:
        torch.distributed.destroy_process_group()


@BOTH_BUDGETS
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_module(budget, training):
    wrapper = Invariant(torch.jit.script(small_cnn().train(training)), memory_budget=budget)
    assert "fused: nothing" in repr(wrapper)
    assert_plain(wrapper, pictures(), small_cnn().train(training))
