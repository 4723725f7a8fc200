"""A trained model as one safetensors file. Loading one runs no code from it."""

import dataclasses
import hashlib
import importlib
import json
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from ..data.preprocessing import Preprocessing
from ..data.value_range import ValueRange
from ..files import StrPath
from ..outputs import MODEL, MODEL_KEY, check_model_path, write_output
from .backbone.checkpoint import MissingExtraError
from .cnn.inference import FittedNetwork
from .image_model import ImageModel
from .migration import migrate
from .prediction import FittedClassifier, check_stored_shape
from .record import TrainingRecord
from .training import resolve_device

FORMAT_VERSION = 2
# Each kind's module and class. The class has the name as its `KIND`, `export() -> (tensors, JSON metadata)`, and the
# class method `restore(tensors, metadata, classes)`.
KINDS = {
    "cnn": ("cnn.estimator", "RotationInvariantClassifier"),
    "scattering": ("scattering_svm", "ScatteringClassifier"),
}


def estimator_class(kind: str) -> Any:
    """The scikit-learn estimator of one of `KINDS`, imported only now."""
    module, name = KINDS[kind]
    return getattr(importlib.import_module(f".{module}", __package__), name)


def as_image_model(model: ImageModel | FittedClassifier) -> ImageModel:
    """A fitted model of one of `KINDS`, from such a model or from its estimator alone."""
    classifier = model.classifier if isinstance(model, ImageModel) else model
    if getattr(classifier, "KIND", None) not in KINDS:
        raise ValueError(f"a {type(classifier).__name__} cannot be saved as a model file")
    if not classifier.__sklearn_is_fitted__():
        raise ValueError("the classifier has not been fitted, so there is nothing to save")
    check_stored_shape(classifier.input_shape())
    if isinstance(model, ImageModel):
        return model
    return ImageModel(model, model.preprocessing_) if model.preprocessing_ else ImageModel.of(model)


def save_model(model: ImageModel | FittedClassifier, path: StrPath) -> None:
    """Write a model, or an estimator that was fitted on arrays, to `path`.

    Only a model file is replaced, and it stays whole until the new one is.
    """
    model = as_image_model(model)
    classifier = model.classifier
    check_model_path(path)
    tensors, metadata = classifier.export()
    tensors = {name: tensor.detach().cpu().clone().contiguous() for name, tensor in tensors.items()}
    header = {
        "version": FORMAT_VERSION,
        "kind": classifier.KIND,
        "labels": classifier.classes_.tolist(),
        "preprocessing": dataclasses.asdict(model.preprocessing),
        "classifier": metadata,
        "training": classifier.training_ and dataclasses.asdict(classifier.training_),
    }
    header["checksum"] = _checksum(header, tensors)
    write_output(path, MODEL, safetensors.torch.save(tensors, {MODEL_KEY: json.dumps(header)}))


def load_model(path: StrPath, *, refittable: bool = True, device: str | torch.device | None = None) -> ImageModel:
    """Read a model. A damaged, foreign or newer file raises a ValueError that names it.

    Unless `refittable`, a CNN comes back as a `FittedNetwork`, which spares the import of scikit-learn. It
    predicts on `device`, by default the GPU if there is one.
    """
    if device is not None:
        resolve_device(device)
    open(path, "rb").close()  # Python's own errors name the file and the cause
    try:
        with safetensors.safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get(MODEL_KEY)
            if text is not None:
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, OSError) as error:
        raise ValueError(f"{path}: not a rotsym model file, or a damaged one ({error})") from error
    if text is None:
        raise ValueError(f"{path}: a safetensors file, but not a rotsym model")
    try:
        header = json.loads(text)
        if header["version"] <= FORMAT_VERSION:
            return _restore(header, tensors, refittable, device)
    except MissingExtraError as error:
        raise MissingExtraError(f"{path}: {error}") from error
    except (ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
        raise ValueError(f"{path}: the model file is damaged ({str(error).splitlines()[0]})") from error
    raise ValueError(
        f"{path}: written by a newer rotsym_ext, in format {header['version']}; this one reads up to {FORMAT_VERSION}"
    )


def _restore(
    header: dict[str, Any], tensors: dict[str, Tensor], refittable: bool, device: str | torch.device | None
) -> ImageModel:
    if header.pop("checksum") != _checksum(header, tensors):
        raise ValueError("its checksum does not match")
    migrate(header, tensors)
    kind = FittedNetwork if header["kind"] == FittedNetwork.KIND and not refittable else estimator_class(header["kind"])
    classifier = kind.restore(tensors, header["classifier"], np.array(header["labels"]))
    classifier.device = device
    fields = header["preprocessing"]
    classifier.preprocessing_ = Preprocessing(**{**fields, "values": ValueRange.from_json(fields["values"])})
    classifier.training_ = TrainingRecord.from_json(header["training"]) if header.get("training") else None
    return ImageModel(classifier, classifier.preprocessing_)


def _checksum(header: dict[str, Any], tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        array = tensor.numpy()
        digest.update(f"{name} {array.dtype.name} {array.shape}".encode() + array.tobytes())
    return digest.hexdigest()
