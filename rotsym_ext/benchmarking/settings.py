"""What a benchmark is asked to measure."""

import importlib.util
from collections.abc import Iterable
from typing import NamedTuple

import torch

OURS = "rotsym"
EAGER = ("eager", "channels-last")
MODES = ("inference", "training")
# The packages that each engine needs. These run inference on a CPU, in float32.
ENGINES = {"openvino": ("openvino", "onnx", "onnxscript"), "onnxruntime": ("onnxruntime", "onnx", "onnxscript")}
OPTIONAL = ("compiled", *ENGINES)


class Settings(NamedTuple):
    """Each contender is timed for `seconds` in each mode, or with 0 only called once."""

    baselines: tuple[str, ...] = EAGER
    modes: tuple[str, ...] = MODES
    seconds: float = 1.0
    memory: bool = False
    cuda_graphs: bool = False


def parse_baselines(also: str | Iterable[str], device: torch.device, dtype: torch.dtype) -> tuple[str, ...]:
    """The eager baselines and those in `also`, if they can run here."""
    names = tuple(dict.fromkeys([also] if isinstance(also, str) else also))
    for name in names:
        if name not in OPTIONAL:
            raise ValueError(f"the baselines that can be added are {', '.join(OPTIONAL)}; got {name!r}")
        if name in ENGINES and (device.type != "cpu" or dtype != torch.float32):
            raise ValueError(f"{name} is a baseline for float32 on the CPU, but the images are {dtype} on {device}")
        if missing := [package for package in ENGINES.get(name, ()) if importlib.util.find_spec(package) is None]:
            raise ValueError(f"the baseline {name} needs packages that are missing: pip install {' '.join(missing)}")
    return (*EAGER, *names)
