"""Bad input gets an error that names the cause, on every path."""

import numpy as np
import pytest
import torch
from op_cases import Case

import rotsym_ext as rs
from rotsym_ext.ops import library, reference
from rotsym_ext.ops.checks import split_inputs

IMAGES, WEIGHTS, BIASES, READOUT = split_inputs(Case((2, 3, 8, 8)).inputs())
GOOD = {"images": IMAGES, "weights": WEIGHTS, "biases": BIASES, "readout": READOUT}
OPTIONS = ([0.0, 45.0], False, True, 0.0, 1, [1, 1], 1, False)

BAD = [
    ({"images": IMAGES[0, 0]}, r"\(N, C, H, W\), got \(8, 8\)"),
    ({"images": IMAGES[0]}, r"\(N, C, H, W\), got \(3, 8, 8\)"),
    ({"images": IMAGES[None]}, r"\(N, C, H, W\), got \(1, 2, 3, 8, 8\)"),
    ({"images": IMAGES[:, :, :0]}, "at least one channel, row and column"),
    ({"images": IMAGES.to(torch.uint8)}, "floating point.*torch.uint8"),
    ({"images": IMAGES.cfloat()}, "floating point.*complex"),
    ({"images": IMAGES.numpy()}, "images must be a tensor, got ndarray"),
    ({"images": IMAGES.permute(0, 2, 3, 1)}, "expects 3 input channels.*have 8; for channels-last"),
    ({"images": IMAGES[:, :2]}, "expects 3 input channels.*have 2$"),
    ({"images": IMAGES.double()}, r"weights\[0\] must have the images' dtype torch.float64, got torch.float32"),
    ({"images": IMAGES[:, :, :1, :1].expand(2, 3, 40000, 40000)}, "at most 32768 pixels on a side, got 40000"),
    ({"readout": READOUT.to("meta")}, "readout must be on the images' device cpu, got meta"),
    ({"readout": READOUT[0]}, r"readout must have shape \(heads, 2\), got \(2,\)"),
    ({"weights": WEIGHTS[0]}, "sequences with one tensor per layer"),
    ({"weights": [], "biases": []}, "at least one layer"),
    ({"weights": WEIGHTS[:1]}, "one bias per weight"),
    ({"weights": [WEIGHTS[0], WEIGHTS[1][:, :2]]}, r"weights\[1\].*expects 2 input channels.*gives 3"),
    ({"weights": [WEIGHTS[0], WEIGHTS[1][..., :2]]}, r"weights\[1\] must have shape \(outputs, inputs, M, M\)"),
    ({"weights": [WEIGHTS[0], torch.zeros(1).expand(2, 3, 300, 300)]}, "past the limits of kernels of size 255"),
    ({"biases": [BIASES[0], None]}, r"biases\[1\] must be a tensor, got NoneType"),
    ({"biases": BIASES[::-1]}, r"biases\[0\] must have shape \(3,\), got \(2,\)"),
    ({"angles": 0}, "number of angles must be at least 1"),
    ({"angles": []}, "number of angles must be at least 1"),
    ({"angles": 10**12}, "number of angles must be at most 4096"),
    ({"angles": range(10**12)}, "number of angles must be at most 4096"),
    ({"angles": 45.0}, "a count or a sequence of degrees, got 45.0"),
    ({"angles": True}, "whole number, got True"),
    ({"angles": [0, float("nan")]}, "angles must be finite, got nan"),
    ({"angles": [float("inf")], "expand": False}, "angles must be finite, got inf"),
    ({"images": torch.zeros(1, 3, 8, 32768), "fill": "edge"}, "8×32768 image turns on a canvas of 32770×32770"),
    ({"fill": "mirror"}, '"edge" or "reflect", got \'mirror\''),
    ({"fill": [0.0, 1.0]}, "fill has 2 numbers, but the images have 3 channels"),
    ({"fill": torch.zeros(3, 1, 1)}, "one number for each channel"),
    ({"fill": []}, "one number for each channel"),
    ({"interpolation": "bicubic"}, '"nearest" or "bilinear", got .bicubic'),
    ({"slopes": 0.1}, "one slope per layer, got 0.1"),
    ({"slopes": [0.1]}, "one slope for each of the 2 layers, got 1"),
    ({"slopes": [0, -0.1]}, "slope must be from 0 .* to 1 .*, got -0.1"),
    ({"slopes": [0, float("nan")]}, "slope must be from 0 .* to 1 .*, got nan"),
    ({"slopes": [0, None]}, "slope must be a number, got None"),
    ({"pools": "max"}, "one pool per layer, got 'max'"),
    ({"pools": ["max", "mean"]}, '"max" or "avg", got .mean'),
    (
        {"images": IMAGES[..., :3, :3], "pools": ["max", "avg"], "expand": False},
        "pooling leaves no position in a 3×3 image; the smallest image that fits is 4×4",
    ),
    ({"bound": 1, "pools": ["max", None], "strides": (2, 1), "expand": False}, "bound=1 .* 11×11"),
    ({"bound": -1}, "bound must be at least 0"),
    ({"bound": 1.5}, "bound must be a whole number"),
    ({"bound": 6}, "bound=6 leaves no position in a 8×8 image; the smallest image that fits is 9×9"),
    ({"bound": 3, "strides": (2, 1), "expand": False}, "bound=3 .* 13×13"),
    ({"bound": 10**9}, "no image is large enough"),
    ({"strides": (1,)}, "one stride for each of the 2 layers, got 1"),
    ({"strides": 2}, "one stride per layer"),
    ({"strides": (1, 0)}, "stride must be at least 1"),
    ({"groups": 2}, "3 outputs, which do not split into 2 groups"),
    ({"groups": 0}, "groups must be at least 1"),
]


@pytest.mark.parametrize("function", [rs.rotate_conv_max, reference.rotate_conv_max], ids=["fused", "reference"])
@pytest.mark.parametrize(("change", "message"), BAD, ids=range(len(BAD)))
def test_bad_arguments(function, change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        function(**{**GOOD, **change})


@pytest.mark.parametrize(("change", "message"), [(c, m) for c, m in BAD if "bound" not in c])
def test_bad_arguments_to_score_maps(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rs.score_maps(**{**GOOD, **change})


@pytest.mark.parametrize(
    ("layers", "message"),
    [({"slopes": [0.5]}, "one entry for each"), ({"slopes": [0.0, 2.0]}, "got 2.0"), ({"pools": [0, 3]}, "at most 2")],
)
@pytest.mark.parametrize("op", [library.FUSED, library.MAPS])
def test_the_registered_ops_check_their_layer_options(op, layers, message):
    with pytest.raises(ValueError, match=message):
        op([IMAGES, *WEIGHTS, *BIASES, READOUT], *OPTIONS, **layers)


def test_the_dense_backward_op_checks_its_gradient():
    with pytest.raises(ValueError, match=r"expected a gradient like \(\(2, 2, 2, 12, 12\)"):
        library.MAPS_BACKWARD(torch.zeros(2, 2, 2, 12, 11), [IMAGES, *WEIGHTS, *BIASES, READOUT], [True] * 6, *OPTIONS)


@pytest.mark.parametrize(
    ("images", "message"),
    [(IMAGES[0], r"\(N, C, H, W\)"), (IMAGES.long(), "floating point"), (IMAGES.numpy(), "must be a tensor")],
)
def test_bad_images_to_rotate(images, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rs.rotate(images)


COLUMN = [[10.0], [20.0]]
NOT_FLAT = [COLUMN, [(10,), (20,)], torch.tensor(COLUMN), np.array(COLUMN), torch.tensor([[10, 20]]), torch.tensor(10)]


@pytest.mark.parametrize("angles", [*NOT_FLAT, list(torch.tensor(COLUMN)), list(np.array(COLUMN))], ids=str)
def test_angles_for_each_image_are_refused(angles):
    for call in (
        lambda: rs.rotate(IMAGES, angles),
        lambda: reference.rotate(IMAGES, angles),
        lambda: rs.rotate_conv_max(**GOOD, angles=angles),
        lambda: rs.score_maps(**GOOD, angles=angles),
        lambda: rs.locate(torch.zeros(1, 3, dtype=torch.int64), (8, 8), [3], angles=angles),
        lambda: rs.nn.RotateConvMax(1, 2, 3, angles=angles),
        lambda: rs.nn.MultiAngleCNN(2, 3, 0, angles),
    ):
        with pytest.raises(ValueError, match="flat sequence of degrees, each of which is applied to every image"):
            call()


@pytest.mark.parametrize("angles", [torch.tensor([10, 20]), np.array([10.0, 20.0]), list(torch.tensor([10, 20]))])
def test_flat_arrays_of_angles_are_taken(angles):
    assert torch.equal(rs.rotate(IMAGES, angles), rs.rotate(IMAGES, [10, 20]))


@pytest.mark.parametrize("size", [(8, 32768), (4097, 32), (255, 32768)])
def test_the_whole_canvas_of_a_long_thin_image_is_refused(size):
    images = torch.zeros(1).expand(1, 3, *size)
    for call in (rs.rotate, reference.rotate, lambda x, **views: rs.score_maps(x, WEIGHTS, BIASES, READOUT, **views)):
        with pytest.raises(ValueError, match="one side may be at most 128 times the other"):
            call(images)
    assert rs.rotate(images[:, :1], [180], expand=False).shape == (1, 1, 1, *size)


@pytest.mark.parametrize("expand", [False, True])
@pytest.mark.parametrize("bound", [4, 7, 12])
def test_the_size_that_the_error_names_is_the_smallest(bound, expand):
    def run(side):
        return rs.rotate_conv_max(torch.ones(1, 3, side, side), WEIGHTS, BIASES, READOUT, bound=bound, expand=expand)

    with pytest.raises(ValueError, match="smallest") as error:
        run(2)
    side = int(str(error.value).rpartition("×")[2])
    assert run(side).values.isfinite().all()
    with pytest.raises(ValueError, match="leaves no position"):
        run(side - 1)


@pytest.mark.parametrize(("position", "value"), [(0, []), (4, -1), (5, [1]), (5, [0, 1]), (5, [1, 2**40]), (6, 0)])
def test_the_registered_op_checks_its_own_options(position, value):
    options = [value if i == position else option for i, option in enumerate(OPTIONS)]
    with pytest.raises(ValueError, match=r"must be|need"):
        library.FUSED([IMAGES, *WEIGHTS, *BIASES, READOUT], *options)


def test_the_registered_backward_op_checks_its_winners():
    inputs = [IMAGES, *WEIGHTS, *BIASES, READOUT]
    values, indices = library.FUSED(inputs, *OPTIONS)
    for wrong in (indices + 100, -indices - 1, indices[:1], indices.int()):
        with pytest.raises(ValueError, match="indices"):
            library.FUSED_BACKWARD(values, wrong, inputs, [True] * 6, *OPTIONS)


def test_the_registered_adjoint_of_rotate_checks_its_gradient():
    with pytest.raises(ValueError, match=r"gradient of shape \(2, 2, 3, 12, 12\), got \(2, 2, 3, 8, 8\)"):
        library.ROTATE_BACKWARD(torch.zeros(2, 2, 3, 8, 8), 8, 8, *OPTIONS[:4])


def test_an_unknown_instruction_set():
    with pytest.raises(ValueError, match=f"{rs.build_info()['cpu_target']}.*got 'mmx'"):
        rs._native.set_cpu_target("mmx")
