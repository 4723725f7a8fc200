"""Convert a model, check the result in ONNX Runtime, and save it."""

import copy
import importlib
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from ...files import StrPath
from ...outputs import EXPORT, ONNX_PRODUCER, check_export_path, write_output
from ..cnn.inference import FittedNetwork
from ..image_model import ImageModel
from ..model_file import as_image_model
from ..prediction import FittedClassifier
from .graph import Predictor
from .metadata import DESCRIPTION, INPUT, OUTPUT, metadata

_OPSET = 18
_MAX_BYTES = 2 * 10**9
_TOLERANCE = 2e-4
_DETAILS = (2, 4, 8, 16, 32, 64)  # random values along a side, in the images on which a file is checked
_BATCH = 8


def export_onnx(model: ImageModel | FittedClassifier, path: StrPath, images: np.ndarray | None = None) -> float:
    """Save a CNN as ONNX, and return the largest difference between its probabilities and the model's own.

    They are compared on generated images, and on `images` as `preprocessing.load` gives them. If they disagree, nothing
    is saved.
    """
    model = as_image_model(model)
    if not isinstance(model.classifier, FittedNetwork):
        raise ValueError("a scattering model cannot be exported to ONNX; train a CNN, with --model cnn")
    check_export_path(path)
    if images is not None and images.shape[1:] != model.preprocessing.shape:
        raise ValueError(f"expected images of shape {model.preprocessing.shape}, got {images.shape[1:]}")
    _check_libraries()
    samples = _generated_images(model)
    content = _convert(model, samples[:2])
    difference = _compare(content, model, samples if images is None else np.concatenate([samples, images]))
    if not difference <= _TOLERANCE:
        raise ValueError(f"{path}: not saved, as ONNX Runtime's probabilities are off the model's by {difference:.2g}")
    write_output(path, EXPORT, content)
    return difference


def _check_libraries() -> None:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime reports to Microsoft from its import on
    try:
        for name in ("onnx", "onnxruntime", "onnxscript"):
            importlib.import_module(name)
    except ImportError as error:
        raise ValueError(
            f"exporting needs the extra 'onnx' ({error}): pip install onnx onnxruntime onnxscript"
        ) from None


def _generated_images(model: ImageModel) -> np.ndarray:
    """Patterns from coarse to fine, with the training images' brightness and contrast."""
    network, (channels, *sides) = model.classifier.network_, model.preprocessing.shape
    generator = torch.Generator().manual_seed(0)
    patterns = (torch.randn(1, channels, count, count, generator=generator) for count in _DETAILS)
    standard = torch.cat([torch.nn.functional.interpolate(each, sides, mode="bicubic") for each in patterns])
    return (network.centre + network.scale * standard).numpy()


def _convert(model: ImageModel, example: np.ndarray) -> bytes:
    predictor = Predictor(model.classifier).eval()
    if (size := sum(tensor.nbytes for tensor in predictor.parameters())) > _MAX_BYTES:
        raise ValueError(f"this model of {size / 1e9:.1f} GB cannot be exported, as one ONNX file holds 2 GB")
    with _quietly():
        try:
            program: Any = torch.onnx.export(
                predictor,
                (torch.from_numpy(example),),
                input_names=[INPUT],
                output_names=[OUTPUT],
                dynamic_shapes=[{0: "batch"}],
                opset_version=_OPSET,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).partition("\n")[0]
            raise ValueError(f"this model cannot be exported to ONNX by torch {torch.__version__}: {cause}") from error
    exported = program.model
    for node in exported.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    exported.producer_name, exported.producer_version, exported.doc_string = ONNX_PRODUCER, None, DESCRIPTION
    exported.metadata_props.update(metadata(model))
    return program.model_proto.SerializeToString()


def _compare(content: bytes, model: ImageModel, images: np.ndarray) -> float:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    batches = np.split(images.astype(np.float32), range(1, len(images), _BATCH))  # the first has one image
    found = np.concatenate([session.run(None, {INPUT: batch})[0] for batch in batches])
    classifier = copy.copy(model.classifier)
    classifier.device = "cpu"  # a GPU may round to TF32
    expected = classifier.assess(images, np.zeros(len(images), dtype=bool)).probabilities
    return float(np.abs(found - expected).max())


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter remarks on torchvision and on its own insides."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)
