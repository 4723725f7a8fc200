"""OpenVINO and ONNX Runtime on an exported module. For the benchmark's own process, whose settings they change."""

import logging
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..nn.nested import leaves

Inference = Callable[[], Sequence[np.ndarray]]


class _Flat(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, images: Tensor) -> list[Tensor]:
        return leaves(self.module(images))


@torch.no_grad()
def export(module: nn.Module, images: Tensor) -> bytes:
    """For this one shape, which lets an engine plan best."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    program: Any = torch.onnx.export(_Flat(module).eval(), (images,), verbose=False)
    return program.model_proto.SerializeToString()


def openvino(model: bytes, images: np.ndarray) -> Inference:
    # The package imports its converter if it can, and that reports each import to Intel. The runtime needs none.
    sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]
    from openvino import Core

    settings = {
        "INFERENCE_PRECISION_HINT": "f32",  # the default is bfloat16 where the processor has it
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_HYPER_THREADING": True,
        "ENABLE_CPU_PINNING": False,  # as for the other contenders
    }
    core = Core()
    request = core.compile_model(core.read_model(model), "CPU", settings).create_infer_request()
    return lambda: request.infer([images], share_inputs=True, share_outputs=True).to_tuple()


def onnxruntime(model: bytes, images: np.ndarray) -> Inference:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # it reports to Microsoft unless this is set before it loads
    from onnxruntime import InferenceSession, SessionOptions

    options = SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    session = InferenceSession(model, options, providers=["CPUExecutionProvider"])
    inputs = {session.get_inputs()[0].name: images}
    return lambda: session.run(None, inputs)


LOADERS = {"openvino": openvino, "onnxruntime": onnxruntime}
