"""The op inside a user's model: compiled, exported, under autocast, and across threads and processes."""

import copy
import io
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from op_cases import Case
from torch import nn
from torch.testing import assert_close

import rotsym_ext as rs
from rotsym_ext.ops import library

ROOT = Path(__file__).parents[2]


POOLED = {"interpolation": "bilinear", "fill": "reflect", "slopes": (0.1, 1), "pools": ("max", None), "bound": 0}
DENSE = {"interpolation": "bilinear", "fill": (0.5, 0.0, 1.0), "pools": (None, "avg"), "dense": True}


class MeanScore(rs.nn.RotateConvMax):
    def forward(self, images):
        return self.score_maps(images).mean((1, 3, 4))


def make_model(device="cpu", dense=False, **options):
    """Trainable layers before and after."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        kind = MeanScore if dense else rs.nn.RotateConvMax
        layer = kind(3, [6, 5], [3, 4], heads=4, **{"bound": 1, "strides": (1, 2), **options})
        return nn.Sequential(nn.Conv2d(2, 3, 1), layer, nn.Linear(4, 2)).to(device)


def make_images(count=3, height=12, width=14, device="cpu"):
    return torch.randn(count, 2, height, width, generator=torch.Generator().manual_seed(count)).to(device)


def outputs_and_gradients(run, model, images):
    outputs = run(images)
    return outputs, torch.autograd.grad(outputs.float().square().sum(), list(model.parameters()))


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        ("inductor", {}),
        ("aot_eager", {"angles": [0, 33.0], "fill": "edge", "per_view": True}),
        ("aot_eager", POOLED),
        ("aot_eager", DENSE),
    ],
)
def test_one_compilation_serves_every_batch_and_image_size(device, backend, options):
    model = make_model(device, **options)[1:]
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    for call, (count, height, width) in enumerate([(7, 12, 14), (9, 21, 17), (8, 30, 30)]):
        images = torch.randn(count, 3, height, width, generator=torch.Generator().manual_seed(0)).to(device)
        with torch.compiler.set_stance("fail_on_recompile" if call else "default"):
            assert_close(outputs_and_gradients(compiled, model, images), outputs_and_gradients(model, model, images))


def test_compiled_functions_with_any_options(device):
    inputs = Case().inputs(device=device)

    def run(images, fill, angles):
        turned = rs.rotate(images, angles, fill=fill)
        return turned, *rs.rotate_conv_max(images, inputs[1:3], inputs[3:5], inputs[5], angles=angles, fill=fill)

    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    for side, fill, angles in [(9, 0.0, 4), (12, 1.0, 3), (11, 2.0, (10.0, 20.0)), (10, "edge", (30.0, 5.0))]:
        images = inputs[0][..., :side, :side].clone().requires_grad_()
        got, expected = compiled(images, fill, angles), run(images, fill, angles)
        assert_close(got, expected)
        assert_close(
            *(torch.autograd.grad(turned.sum() + values.sum(), images) for turned, values, _ in (got, expected))
        )


@pytest.mark.parametrize("transform", ["grad", "jvp"])
def test_function_transforms_inside_compiled_code(device, transform):
    case = Case()
    images, *parameters = case.inputs(device=device)

    def run(images):
        def total(x):
            return rs.rotate_conv_max(x, parameters[:2], parameters[2:4], parameters[4]).values.sum()

        return torch.func.grad(total)(images) if transform == "grad" else torch.func.jvp(total, (images,), (images,))

    assert_close(torch.compile(run, fullgraph=True, backend="aot_eager")(images), run(images))


@pytest.mark.parametrize(("strict", "options"), [(False, {}), (True, {}), (True, POOLED), (False, DENSE)])
def test_an_exported_program_takes_new_sizes_and_trains(device, strict, options):
    model = make_model(device, **options)
    sizes = {0: torch.export.Dim("batch", max=1000), 2: torch.export.Dim.DYNAMIC, 3: torch.export.Dim.DYNAMIC}
    program = torch.export.export(model, (make_images(device=device),), dynamic_shapes=(sizes,), strict=strict)
    assert any(node.target is (library.MAPS if options is DENSE else library.FUSED) for node in program.graph.nodes)
    torch.export.save(program, stored := io.BytesIO())
    loaded, images = torch.export.load(stored).module(), make_images(5, 20, 9, device)
    loaded(images).square().sum().backward()
    outputs, gradients = outputs_and_gradients(model, model, images)
    assert_close(loaded(images), outputs)
    assert_close(
        {n: p.grad for n, p in loaded.named_parameters()},
        dict(zip(dict(model.named_parameters()), gradients, strict=True)),
    )


@pytest.mark.parametrize("options", [{"flip": True, "fill": 0.5}, {"fill": "edge", "per_view": True}, POOLED, DENSE])
def test_onnx(options):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = make_model(**options).eval()
    program = torch.onnx.export(model, (make_images(),), dynamic_shapes=({0: "batch"},), verbose=False)
    runtime = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), providers=["CPUExecutionProvider"])
    images = make_images(5)
    (outputs,) = runtime.run(None, {runtime.get_inputs()[0].name: images.numpy()})
    assert_close(torch.from_numpy(outputs), model(images))


@pytest.mark.parametrize(("dtype", "options"), [(torch.bfloat16, {}), (torch.float16, {}), (torch.bfloat16, DENSE)])
def test_autocast_keeps_the_op_in_float32(device, dtype, options):
    model, images = make_model(device, **options)[:2], make_images(device=device)

    def under_autocast(images):
        with torch.autocast(device.type, dtype):
            return model(images)

    def by_hand(images):
        with torch.autocast(device.type, dtype):
            halves = model[0](images)
        return model[1](halves.float())

    expected = outputs_and_gradients(by_hand, model, images)
    assert_close(outputs_and_gradients(under_autocast, model, images), expected)
    compiled = torch.compile(under_autocast, fullgraph=True, backend="aot_eager")
    assert_close(outputs_and_gradients(compiled, model, images), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_under_autocast_equals_eager(device, dtype, strict):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = make_model(device)

        def forward(self, images):
            maps = self.layers[0](images)
            return self.layers[2](self.layers[1](maps)) + rs.rotate(maps, 3).mean()

    model, images = Model(), make_images(device=device)
    exported = torch.export.export(model, (images,), strict=strict).module()
    with torch.autocast(device.type, dtype):
        got, expected = (outputs_and_gradients(one, one, images) for one in (exported, model))
    assert_close(got, expected, rtol=0, atol=0 if device.type == "cpu" else 0.1)  # a GPU adds the maps' in any order


@pytest.mark.parametrize("kind", ["DenseHeadCNN", "MaxHeadCNN", "QuarterTurnCNN", "MultiAngleCNN"])
def test_exported_classifiers_under_autocast(device, kind):
    model = getattr(rs.nn, kind)([3], [3], 1, 4, generator=torch.Generator().manual_seed(0)).to(device)
    images = make_images(device=device)[:, :1]
    exported = torch.export.export(model, (images,)).module()
    with torch.autocast(device.type):
        for batch in (images, images.to(torch.get_autocast_dtype(device.type))):
            assert_close(exported(batch), model(batch), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_the_registered_ops_under_autocast(device, dtype):
    images, *parameters = Case().inputs(torch.promote_types(dtype, torch.float32), device)
    images, views = images.to(dtype), ([0.0, 30.0], False, True, 0.0)
    options, needed = (*views, 0, [1, 1], 1, False), [False] + [True] * 5

    def results(inputs):
        values, indices = library.FUSED(inputs, *options)
        turned = library.ROTATE(images, *views)
        grads = library.FUSED_BACKWARD(values, indices, inputs, needed, *options)
        return values, indices, grads, turned, library.ROTATE_BACKWARD(torch.ones_like(turned), 12, 12, *views)

    expected = results([images.to(parameters[0].dtype), *parameters])
    with torch.autocast(device.type):
        assert_close(results([images, *parameters]), expected, rtol=0, atol=0)


def test_second_derivatives_under_autocast_keep_float32(device):
    def second():
        inputs = [x.requires_grad_() for x in Case().inputs(device=device)]
        (slopes,) = torch.autograd.grad(Case().fused(*inputs).values.sum(), inputs[0], create_graph=True)
        return torch.autograd.grad(slopes.square().sum(), inputs[1:3])

    expected = second()
    with torch.autocast(device.type):
        assert_close(second(), expected)


def test_weights_changed_in_place_take_effect_at_once(device):
    case = Case((16, 4, 20, 20), (8, 8))
    inputs = case.inputs(device=device)
    for tensor in inputs:
        case.fused(*inputs)
        tensor.data.mul_(-1.5)
        assert_close(case.fused(*inputs).values, case.plain(*inputs).values, rtol=1e-4, atol=1e-4)


def test_copies_follow_dtype_and_device(device):
    model, images = make_model(), make_images()
    expected = model(images)
    fresh = make_model()
    nn.init.zeros_(fresh[1].readout)
    fresh.load_state_dict(model.state_dict())
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), fresh):
        assert_close(twin.to(device, torch.float64)(images.to(device, torch.float64)).cpu().float(), expected)


def test_a_layer_pickled_without_the_later_options_runs():
    model, images = make_model(), make_images()
    stored = copy.deepcopy(model)
    for name in ("interpolation", "slopes", "pools"):
        vars(stored[1]).pop(name, None)
    assert_close(pickle.loads(pickle.dumps(stored))(images), model(images))


def test_python_threads_at_once(device):
    model = make_model(device)
    batches = [make_images(count, 30, 30, device) for count in range(1, 25)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda images: outputs_and_gradients(model, model, images), batches))
    assert_close(results, [outputs_and_gradients(model, model, images) for images in batches])


class Features(torch.utils.data.Dataset):
    def __init__(self):
        self.model, self.images = make_model().requires_grad_(False), make_images(4, 60, 60)

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.model(self.images[index, None])[0]


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_data_loader_workers(start):
    features = Features()
    expected = features.model(features.images)
    loader = torch.utils.data.DataLoader(features, 4, num_workers=1, multiprocessing_context=start, timeout=120)
    assert_close(next(iter(loader)), expected)


def test_the_distributed_example_trains_as_one_process_does(tmp_path):
    def train(processes):
        output = tmp_path / f"{processes}.pt"
        launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        subprocess.run([*launcher, f"--nproc-per-node={processes}", ROOT / "docs/distributed.py", output], check=True)
        return torch.load(output)

    assert_close(train(2), train(1), rtol=1e-4, atol=1e-5)


def test_shapes_on_the_meta_device():
    case = Case(options={"per_view": True, "flip": True})
    values, indices = case.fused(*case.inputs(device="meta"))
    assert (values.shape, indices.shape) == ((2, 16, 2), (2, 16, 2, 3))


def test_importing_loads_the_ops_and_nothing_heavy():
    script = """if True:
        import sys, rotsym_ext, torch
        x = torch.ones(1, 1, 4, 4, requires_grad=True)
        rotsym_ext.rotate_conv_max(x, [x], [x[0, 0, 0, :1]], x[0, 0, :, :1]).values.sum().backward()
        assert torch.ops.rotsym_ext.rotate_conv_max
        print(sorted({"torch._dynamo", "sklearn", "scipy", "matplotlib", "PIL", "shapely", "sympy"} & set(sys.modules)))
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
