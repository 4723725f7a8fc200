"""The plain computation that defines the wrappers, and modules to compare them on."""

import copy
import math
import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

import rotsym_ext as rs
from rotsym_ext.nn.nested import leaves, map_leaves
from rotsym_ext.ops import reference
from rotsym_ext.ops.unrotation.reference import unrotate


def plain(wrapper, module, images):
    """What `wrapper` stands for, by one call of `module` on the reference's views."""
    options = {name: getattr(wrapper, name) for name in ("flip", "expand", "interpolation")}
    views = reference.rotate(images, wrapper.angles, fill=wrapper.fill, **options)

    def pooled(output):
        output = output.unflatten(0, views.shape[:2])
        if isinstance(wrapper, rs.nn.Equivariant) and output.ndim == 5:
            return unrotate(output, images.shape[2:], wrapper.angles, reduce=wrapper.reduce, **options)
        if wrapper.reduce == "logmeanexp":
            return output.logsumexp(1) - math.log(views.shape[1])
        return output.mean(1) if wrapper.reduce == "mean" else output.max(1).values

    return map_leaves(pooled, module(views.flatten(0, 1)))


def loss_of(output):
    """Each number counts differently."""
    return sum((x * torch.arange(x.numel(), device=x.device).view(x.shape).add(1).cos()).sum() for x in leaves(output))


def step(function, module, images):
    """The output, the gradients and the buffers after one training step."""
    images = images.detach().requires_grad_(images.requires_grad)
    module.zero_grad()
    output = function(images)
    loss_of(output).backward()
    grads = [torch.zeros_like(x) if x.grad is None else x.grad for x in (images, *module.parameters())]
    return leaves(output), grads, list(module.buffers())


def assert_plain(wrapper, images, twin=None, tolerance=1e-8):
    """`twin` is a copy of the wrapped module."""
    twin = copy.deepcopy(wrapper.module) if twin is None else twin
    found = step(wrapper, wrapper.module, images)
    expected = step(lambda x: plain(wrapper, twin, x), twin, images)
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


class Convolutions(TorchFunctionMode):
    """Lists the batch size of each convolution that runs in PyTorch."""

    def __init__(self):
        super().__init__()
        self.batches, self.are_channels_last = [], []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is F.conv2d:
            self.batches.append(len(args[0]))
            self.are_channels_last.append(not args[0].is_contiguous())
        return func(*args, **kwargs or {})


def convolutions_in(function, *args):
    with Convolutions() as seen:
        function(*args)
    return seen.batches


def pictures(*shape, grad=False):
    noise = torch.rand(shape or (2, 3, 12, 12), generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    return noise.requires_grad_(grad)


def ready(module, seed=0):
    """In float64 and eval mode, with weights and statistics that leave nothing at its neutral value."""
    generator = torch.Generator().manual_seed(seed)
    module = module.double().eval()
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point():
            noise = torch.randn(tensor.shape, generator=generator, dtype=tensor.dtype)
            tensor.copy_(noise.abs() + 0.5 if name.endswith("var") else noise / math.sqrt(tensor[0].numel() + 3))
    return module


def block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2))


def small_cnn(pool=nn.AdaptiveAvgPool2d, outputs=3):
    return ready(nn.Sequential(block(3, 4), block(4, 5), pool(1), nn.Flatten(), nn.Linear(5, outputs)))


class UNet(nn.Module):
    """Takes sides that are multiples of 2 ** depth."""

    def __init__(self, depth=2):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 2, 3, padding=1), nn.ReLU(), nn.Conv2d(2, 2, 3, padding=1), nn.ReLU())
        self.down = nn.ModuleList(block(2, 2) for _ in range(depth))
        self.up = nn.ModuleList(nn.Conv2d(4, 2, 3, padding=1) for _ in range(depth))

    def forward(self, x):
        x, skips = self.stem(x), []
        for down in self.down:
            skips.append(x)
            x = down(x)
        for up in self.up:
            x = up(torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], 1))
        return x


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Residual(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, x):
        out = self.body(x)
        out += x
        return F.relu(out)


def _random_convolution(draw, inputs, outputs, keep_size):
    size, options = draw.choice([1, 2, 3, 3, 3, 5]), {"padding": "same", "bias": draw.random() < 0.7}
    unusual = [{}, {}, {}, {}, {"dilation": 2}, {"padding_mode": "replicate"}, {"groups": math.gcd(inputs, outputs)}]
    if not keep_size:
        unusual += [{"padding": size // 2, "stride": 2}, {"padding": "valid"}, {"padding": 0}, {"padding": 1}]
    return nn.Conv2d(inputs, outputs, size, **{**options, **draw.choice(unusual)})


def random_stack(draw, channels, keep_size):
    layers = []
    for _ in range(draw.randint(1, 4)):
        outputs = draw.randint(1, 5)
        layers.append(_random_convolution(draw, channels, outputs, keep_size))
        channels = outputs
        after = [
            nn.BatchNorm2d(channels, affine=draw.random() < 0.7, momentum=draw.choice([0.3, None])),
            draw.choice([nn.LeakyReLU(0.2), nn.LeakyReLU(0.5), nn.ReLU(), nn.Tanh(), nn.LeakyReLU(1.5)]),
            draw.choice([nn.Identity(), nn.Dropout(0.0)]),
            nn.Identity() if keep_size else draw.choice([nn.MaxPool2d(2), nn.AvgPool2d(2), nn.MaxPool2d(3, 1, 1)]),
        ]
        after = [layer for layer in after if draw.random() < 0.65]
        layers += draw.sample(after, len(after)) if draw.random() < 0.3 else [nn.Sequential(*after)]
        if draw.random() < 0.15:
            layers.append(Residual(nn.Sequential(nn.Tanh(), _random_convolution(draw, channels, channels, True))))
    return layers, channels


def random_case(seed, **given):
    """A wrapper and its images."""
    draw = random.Random(seed)
    while True:
        dense, inputs = draw.random() < 0.35, draw.randint(1, 3)
        layers, channels = random_stack(draw, inputs, dense)
        if not dense and draw.random() < 0.85:
            pool = draw.choice([nn.AdaptiveAvgPool2d(1), nn.AdaptiveMaxPool2d(1)])
            layers += [pool, nn.Flatten(), nn.Linear(channels, draw.randint(1, 3))]
        module = ready(nn.Sequential(*layers), seed)
        height = draw.randint(8, 17)
        images = pictures(draw.randint(1, 3), inputs, height, draw.choice([height, 11]), grad=draw.random() < 0.5)
        try:
            module(images)
            break
        except RuntimeError:  # too small for these layers
            continue
    options = {
        "angles": draw.choice([1, 2, 3, 4, 8, [10, 0, 180, 0.5]]),
        "flip": draw.random() < 0.3,
        "reduce": draw.choice(["mean", "max"] if dense else ["mean", "max", "logmeanexp"]),
        "interpolation": draw.choice(["bilinear", "bilinear", "nearest"]),
        "expand": draw.random() < 0.3,
        "fill": draw.choice(["reflect", "reflect", "edge", 0.3, [0.1, 0.5, 0.9][:inputs]]),
    }
    # Equal maxima would be told apart by rounding, which moves the images' gradient but not the weights'.
    if options["interpolation"] == "nearest" or options["fill"] != "reflect" or options["expand"] or height != 11:
        has_maxima = options["reduce"] == "max" or "Max" in repr(module)
        images = images.detach() if has_maxima else images
    return (rs.nn.Equivariant if dense else rs.nn.Invariant)(module, **options, **given), images
