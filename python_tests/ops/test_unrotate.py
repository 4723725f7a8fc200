"""Turning maps back, and pooling them."""

import io
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from op_cases import threads
from sampling_cases import ANGLES, SIZES, each_target, noise, unrotate_by_grid
from torch.testing import assert_close

import rotsym_ext as rs
from rotsym_ext.ops import reference
from rotsym_ext.ops.backends import cpu, fallback
from rotsym_ext.ops.options import parse_views
from rotsym_ext.ops.plan import turned_shape
from rotsym_ext.ops.unrotation.functional import unrotate_chunk
from rotsym_ext.ops.unrotation.library import UNROTATE, UNROTATE_BACKWARD
from rotsym_ext.ops.unrotation.options import Unrotation, as_fields, parse_unrotation

BOTH = (rs.unrotate, reference.unrotate)
REDUCTIONS = ["mean", "max", None]
INTERPOLATIONS = ["nearest", "bilinear"]


def random_maps(shape, angles=8, dtype=torch.float32, **options):
    return noise(*turned_shape(shape, parse_views(angles, **options)), dtype=dtype)


def with_gradient(run, maps):
    maps = maps.detach().requires_grad_()
    results = run(maps)
    return results, *torch.autograd.grad(results, maps, noise(*results.shape).to(results))


@settings(max_examples=100)
@given(SIZES, ANGLES, st.integers(1, 9), st.booleans(), st.booleans(), st.sampled_from(REDUCTIONS))
def test_results_and_their_gradient_are_grid_samples(device, size, angles, batch, flip, expand, reduce):
    maps = random_maps((batch, 2, *size), angles, torch.float64, flip=flip, expand=expand)
    expected = with_gradient(lambda x: unrotate_by_grid(x, size, angles, flip, reduce), maps)
    for unrotate in BOTH:
        options = {"flip": flip, "expand": expand, "reduce": reduce}
        got = with_gradient(lambda x: unrotate(x.to(device), size, angles, **options).cpu(), maps)  # noqa: B023
        assert_close(got, expected, atol=1e-9, rtol=0)


@pytest.mark.parametrize("interpolation", INTERPOLATIONS)
@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("shape", [(7, 3, 70, 90), (3, 3, 150, 139), (1, 2, 270, 300), (1, 1, 2, 300)], ids=str)
def test_large_and_thin_maps_follow_the_reference(device, shape, reduce, interpolation):
    options = {"angles": [41, 180] if shape[0] == 3 else [41, 225], "expand": False}
    maps = random_maps(shape, **options).to(device)

    def results(unrotate):
        return with_gradient(
            lambda x: unrotate(x, shape[2:], **options, interpolation=interpolation, reduce=reduce), maps
        )

    expected = results(reference.unrotate)
    for _ in each_target():
        assert_close(results(rs.unrotate), expected, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("interpolation", INTERPOLATIONS)
@pytest.mark.parametrize("unrotate", BOTH)
def test_quarter_turns_come_back_exactly(device, unrotate, interpolation):
    images = noise(2, 3, 6, 10).to(device)
    images[0, 0, 2, 3], images[0, 1, 4, 4] = math.nan, math.inf
    every = unrotate(rs.rotate(images, 4, flip=True), (6, 10), 4, flip=True, interpolation=interpolation, reduce=None)
    assert_close(every, images[:, None].expand_as(every), atol=0, rtol=0, equal_nan=True)


def test_nearest_ties_round_down_on_the_canvas(device):
    maps = torch.arange(9.0, device=device).view(1, 1, 1, 3, 3).expand(1, 2, 1, 3, 3)
    every = rs.unrotate(maps, (2, 3), [0, 90], expand=False, interpolation="nearest", reduce=None)[0, :, 0]
    assert torch.equal(every, torch.stack([maps[0, 0, 0, :2], maps[0, 0, 0, :, :2].rot90(-1)]))


@settings(max_examples=60)
@given(
    SIZES, st.sampled_from([4, 8, 28]), st.booleans(), st.sampled_from(INTERPOLATIONS), st.sampled_from(REDUCTIONS[:2])
)
def test_turning_or_mirroring_the_input_does_the_same_to_the_result(size, count, expand, interpolation, reduce):
    options = {"flip": True, "expand": expand, "interpolation": interpolation}

    def run(images):
        views = rs.rotate(images, count, **options)
        return rs.unrotate(views.cumsum(3) + views.roll(1, 4), images.shape[2:], count, reduce=reduce, **options)

    images = noise(1, 2, *size)
    assert torch.equal(run(images.rot90(1, (2, 3))), run(images).rot90(1, (2, 3)))
    assert torch.equal(run(images.flip(3)), run(images).flip(3))


@pytest.mark.parametrize("unrotate", BOTH)
def test_only_views_that_cover_a_pixel_count_unless_none_does(device, unrotate):
    maps = torch.tensor([1.0, math.nan], device=device).view(1, 2, 1, 1, 1).expand(1, 2, 1, 9, 9)
    for reduce in ("mean", "max"):
        partly, nowhere = (unrotate(maps, (9, 9), [first, 45], expand=False, reduce=reduce)[0, 0] for first in (0, 40))
        assert partly[0, 0] == 1
        assert partly[4, 4].isnan()
        assert nowhere[0, 0].isnan()


@pytest.mark.parametrize("unrotate", BOTH)
@pytest.mark.parametrize("values", [[0, 2, 2, 1], [0, math.nan, math.nan, 1], [-math.inf] * 4], ids=str)
def test_the_first_maximum_takes_the_gradient(device, unrotate, values):
    maps = torch.tensor(values, dtype=torch.float32, device=device).view(1, 4, 1, 1, 1).repeat(1, 1, 1, 3, 3)
    (grad,) = torch.autograd.grad(unrotate(maps.requires_grad_(), (3, 3), 4, expand=False, reduce="max").sum(), maps)
    assert grad.sum((0, 2, 3, 4)).tolist() == ([9, 0, 0, 0] if values[0] else [0, 9, 0, 0])


@pytest.mark.parametrize("angles", [8, [45, 30, 0], [45, 30, 200]], ids=str)
def test_chunks_make_up_the_whole(device, angles):
    options, size = {"flip": True, "expand": False}, (12, 15)
    maps, views = random_maps((2, 2, *size), angles, **options).to(device), parse_views(angles, **options)
    chunks = [(maps[:, first : first + 3], size, views, first) for first in range(0, maps.shape[1], 3)]
    mean = rs.unrotate(maps, size, angles, **options, interpolation="nearest")
    assert_close(sum(unrotate_chunk(*chunk, "mean")[0] for chunk in chunks), mean)
    values, winners = map(torch.stack, zip(*[unrotate_chunk(*chunk, "max") for chunk in chunks], strict=True))
    best = values.max(0, keepdim=True)
    assert_close((best.values[0], winners.gather(0, best.indices)[0]), unrotate_chunk(maps, size, views, 0, "max"))


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_the_back_end_without_kernels_agrees_on_a_chunk(reduce):
    options = Unrotation(parse_unrotation(8, expand=False).views, reduce, first=3)
    maps = noise(2, 1, 3, 11, 11)
    results, winners = cpu.unrotate(maps, 10, 11, options)
    assert_close(fallback.unrotate(maps, 10, 11, options), (results, winners))
    grad = noise(*results.shape)
    assert_close(*[back_end.unrotate_backward(grad, winners, maps.shape, options) for back_end in (cpu, fallback)])


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_nothing_depends_on_the_threads(reduce):
    maps, results = random_maps((1, 2, 120, 150), 3), []
    for count in (1, 2, 5):
        with threads(count):
            results.append(with_gradient(lambda x: rs.unrotate(x, (120, 150), 3, reduce=reduce), maps))
    assert_close(results[1:], results[:1] * 2, atol=0, rtol=0)


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_derivatives_of_every_kind(reduce):
    maps = random_maps((1, 1, 3, 4), [30, 200], torch.float64, expand=False).requires_grad_()

    def function(x):
        return rs.unrotate(x, (3, 4), [30, 200], expand=False, reduce=reduce).square()

    assert torch.autograd.gradcheck(function, maps, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, maps, check_fwd_over_rev=True, fast_mode=True)
    several = torch.stack([maps.detach(), -maps.detach()], 2)
    each = torch.func.grad(lambda x: function(x).sum())
    assert_close(torch.vmap(each, 2)(several), torch.stack([each(x) for x in several.unbind(2)]))
    assert_close(torch.func.jacrev(function)(maps), torch.func.jacfwd(function)(maps))


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_the_registered_ops_keep_torchs_rules(device, reduce):
    fields, maps = as_fields(parse_unrotation(3, reduce=reduce)), random_maps((2, 2, 5, 6), 3).to(device)
    results, winners = UNROTATE(maps, 5, 6, *fields)
    torch.library.opcheck(UNROTATE, (maps.requires_grad_(), 5, 6, *fields))
    torch.library.opcheck(UNROTATE_BACKWARD, (results.requires_grad_(), winners, 3, *fields))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_and_autocast_pool_in_float32(device, dtype):
    maps = random_maps((2, 2, 9, 9)).to(device, dtype)
    with torch.autocast(device.type, dtype):
        got = rs.unrotate(maps, (9, 9))
    assert torch.equal(got, rs.unrotate(maps.float(), (9, 9)).to(dtype))


def test_strided_maps_and_an_empty_batch(device):
    maps = random_maps((3, 2, 9, 9)).to(device).transpose(3, 4)[::2]
    assert torch.equal(rs.unrotate(maps, (9, 9)), rs.unrotate(maps.contiguous(), (9, 9)))
    results, grad = with_gradient(lambda x: rs.unrotate(x, (9, 9), reduce="max"), maps[:0])
    assert (results.shape, grad.shape) == ((0, 2, 9, 9), maps[:0].shape)


class ThereAndBack(torch.nn.Module):
    def __init__(self, reduce, fill="reflect"):
        super().__init__()
        self.reduce, self.fill = reduce, fill

    def forward(self, images):
        views = rs.rotate(images, 6, expand=False, fill=self.fill, interpolation="bilinear")
        return rs.unrotate(views.sin(), images.shape[2:], 6, expand=False, reduce=self.reduce)


@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_compiled_and_exported_programs_take_new_sizes(device, reduce):
    model, example = ThereAndBack(reduce), noise(3, 2, 9, 11).to(device)
    sizes = dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)
    program = torch.export.export(model, (example,), dynamic_shapes=(sizes,))
    assert any(node.target is UNROTATE for node in program.graph.nodes)
    torch.export.save(program, stored := io.BytesIO())
    loaded = torch.export.load(stored).module()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for call, images in enumerate([example, noise(5, 2, 14, 7).to(device)]):
        with torch.compiler.set_stance("fail_on_recompile" if call else "default"):
            for run in (compiled, loaded):
                assert_close(with_gradient(run, images), with_gradient(model, images))
    torch.compiler.reset()


@pytest.mark.parametrize(("reduce", "fill"), [("mean", "reflect"), ("max", (0.5, -1.0))], ids=str)
def test_onnx(reduce, fill):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, images = ThereAndBack(reduce, fill).eval(), noise(5, 2, 9, 11)
    program = torch.onnx.export(model, (images[:3],), dynamic_shapes=({0: "batch"},), verbose=False)
    runtime = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), providers=["CPUExecutionProvider"])
    (outputs,) = runtime.run(None, {runtime.get_inputs()[0].name: images.numpy()})
    assert_close(torch.from_numpy(outputs), model(images))


@pytest.mark.parametrize("unrotate", BOTH)
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"maps": [1.0]}, TypeError, "must be a tensor"),
        ({"maps": torch.zeros(8, 1, 9, 9)}, ValueError, r"unflatten\(0, \(-1, 8\)\)"),
        ({"maps": torch.zeros(1, 8, 1, 9, 9, dtype=torch.int64)}, TypeError, "floating point"),
        ({"maps": torch.zeros(1, 8, 0, 9, 9)}, ValueError, "at least one channel"),
        ({"flip": True}, ValueError, "hold 8 views, but angles and flip give 16"),
        ({"expand": False}, ValueError, "maps are 9×9, but a 5×5 image turns on a canvas of 5×5"),
        ({"size": 5}, ValueError, r"\(height, width\)"),
        ({"size": (5, 0)}, ValueError, "at least 1"),
        ({"size": (5, 5.0)}, TypeError, "whole number"),
        ({"reduce": "sum"}, ValueError, "reduce must be"),
        ({"interpolation": "cubic"}, ValueError, "interpolation must be"),
        ({"angles": [math.nan] * 8}, ValueError, "finite"),
    ],
)
def test_bad_input_names_its_cause(unrotate, change, error, message):
    with pytest.raises(error, match=message):
        unrotate(**{"maps": torch.zeros(1, 8, 1, 9, 9), "size": (5, 5), **change})
