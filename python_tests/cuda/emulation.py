"""Builds the CUDA kernels for the host, and runs cases on them or on a real GPU."""

import ctypes
import hashlib
import importlib.util
import os
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pybind11
import torch

from rotsym_ext.ops.backends import cuda
from rotsym_ext.ops.backends.gpu import Gpu
from rotsym_ext.ops.options import parse_options
from rotsym_ext.ops.plan import checked_plan
from rotsym_ext.ops.reference import Maxima

ROOT = Path(__file__).resolve().parents[2]
SOURCES, SHIM, CACHE = ROOT / "csrc", ROOT / "python_tests/cuda/emulator", ROOT / "build/emulator"
COMPILER = os.environ.get("CXX", "g++")
FLAGS = ["-std=c++17", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", '-DROTSYM_CUDA_ARCHITECTURES="host"']
PYTHON = [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
# Stacks are left out: ASan cannot follow the switches between fibers.
SANITIZE = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "--param=asan-stack=0", "-g1"]


def _cached(command, suffix, content=b""):
    """The command's output file, made once for each `content`."""
    output = CACHE / (hashlib.sha256(repr(command).encode() + content).hexdigest()[:24] + suffix)
    if not output.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        unfinished = output.with_suffix(f".{os.getpid()}")
        subprocess.run([*command, "-o", unfinished], check=True)
        unfinished.replace(output)
    return output


def _compile(source, flags):
    command = [COMPILER, *FLAGS, *flags, f"-I{SHIM}", f"-I{SOURCES}", "-x", "c++", source]
    return _cached([*command, "-c"], ".o", subprocess.run([*command, "-E"], check=True, stdout=subprocess.PIPE).stdout)


def build(sanitize=False, mutant=None):
    """The path of the emulated module. `mutant` is a folder whose headers replace those of the forward pass."""
    kernel = ["-O1", *(SANITIZE if sanitize else [])]
    units = [
        (SHIM / "module.cpp", ["-O0", *PYTHON]),
        (SHIM / "runtime.cpp", ["-O2", "-U_FORTIFY_SOURCE", "-fcf-protection=none"]),
        *((path, ["-O1"]) for path in sorted(SOURCES.glob("cuda/planner/*.cpp"))),
        (SOURCES / "cuda/fused/forward.cu", [*kernel, *([f"-I{mutant}"] if mutant else [])]),
        *((path, kernel) for path in sorted(SOURCES.glob("cuda/*/*.cu")) if path.stem not in ("forward", "device")),
    ]
    with ThreadPoolExecutor(int(os.environ.get("OMP_NUM_THREADS", os.cpu_count()))) as pool:
        objects = list(pool.map(lambda unit: _compile(*unit), units))
    return _cached([COMPILER, "-shared", *(SANITIZE if sanitize else []), *objects], ".so")


def overrides_of(kernels, storage=None, **choices):
    return kernels.Overrides(storage=storage and getattr(kernels.Storage, storage), **choices)


class Emulator:
    device = "cpu"

    def __init__(self, path):
        spec = importlib.util.spec_from_file_location(f"{path.stem}.emulated", path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        self.kernels, self.controls = module.cuda, ctypes.CDLL(path)

    def reverse(self, value):
        """Runs blocks, warps and lanes from the last to the first."""
        self.controls.emulator_reverse(value)

    def drop_barrier(self, path, line):
        self.controls.emulator_drop_barrier(os.fsencode(path), line)

    def gpu(self, cudnn=False, shared_bytes=227 * 1024, **overrides):
        card = self.kernels.DeviceInfo(2, shared_bytes, True)
        return EmulatedGpu(self.kernels, card, overrides_of(self.kernels, **overrides), cudnn)


class EmulatedGpu(Gpu):
    def launch(self, kernel, data, *arguments):
        kernel(*arguments, (0, 0))


class _Op(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gpu, options, dense, *inputs):
        ctx.gpu, ctx.options, ctx.plan = gpu, options, checked_plan(inputs, options, dense)
        if dense:
            values, indices = cuda.score_maps(ctx.plan, inputs, options, gpu), None
        else:
            values, indices = cuda.forward(ctx.plan, inputs, options, gpu)
        ctx.save_for_backward(indices, *inputs)
        return values, indices

    @staticmethod
    def backward(ctx, grad, _):
        (indices, *inputs), needed = ctx.saved_tensors, ctx.needs_input_grad[3:]
        grads = iter(cuda.backward(ctx.plan, grad, indices, inputs, needed, ctx.options, ctx.gpu))
        return None, None, None, *[next(grads) if need else None for need in needed]


@dataclass
class On:
    """A `Case` whose fused op runs on a given `Gpu`."""

    gpu: Gpu
    case: object

    def __getattr__(self, name):
        return getattr(self.case, name)

    def fused(self, *inputs):
        return Maxima(*_Op.apply(self.gpu, parse_options(len(self.kernels), **self.options), False, *inputs))

    def fused_maps(self, *inputs):
        return _Op.apply(self.gpu, parse_options(len(self.kernels), **self.map_options), True, *inputs)[0]
