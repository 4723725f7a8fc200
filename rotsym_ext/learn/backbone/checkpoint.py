"""A pretrained model as plain data, from the Hugging Face Hub or a folder. Only JSON and safetensors are read."""

import json
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import safetensors.torch
from torch import Tensor

from ...files import StrPath

# Types of model in transformers that take one RGB image and, with any settings, fetch nothing while they are built.
MODEL_TYPES = (
    *("beit", "clip_vision_model", "deit", "dinov2", "dinov2_with_registers", "dinov3_vit", "ijepa"),
    *("siglip_vision_model", "swin", "swinv2", "vit", "vit_msn"),
    *("bit", "convnext", "convnextv2", "dinov3_convnext", "efficientnet", "mobilenet_v2", "regnet", "resnet"),
)
_IMAGENET_MEAN, _IMAGENET_STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]

# timm's plain ResNets are those of transformers under other names, so they need neither timm nor torchvision.
_BASIC = {"layer_type": "basic", "hidden_sizes": [64, 128, 256, 512]}
_TIMM_RESNETS: dict[str, dict[str, Any]] = {
    "resnet18": {"depths": [2, 2, 2, 2], **_BASIC},
    "resnet34": {"depths": [3, 4, 6, 3], **_BASIC},
    "resnet50": {"depths": [3, 4, 6, 3]},
    "resnet101": {"depths": [3, 4, 23, 3]},
    "resnet152": {"depths": [3, 8, 36, 3]},
}
_TIMM_NAMES: dict[str, str | Callable[[re.Match[str]], str]] = {
    r"^conv1": "embedder.embedder.convolution",
    r"^bn1": "embedder.embedder.normalization",
    r"^layer(\d)": lambda match: f"encoder.stages.{int(match[1]) - 1}.layers",
    r"conv(\d)": lambda match: f"layer.{int(match[1]) - 1}.convolution",
    r"bn(\d)": lambda match: f"layer.{int(match[1]) - 1}.normalization",
    r"downsample\.0": "shortcut.convolution",
    r"downsample\.1": "shortcut.normalization",
}


class MissingExtraError(ValueError):
    """transformers is not installed."""


@dataclass(frozen=True)
class Checkpoint:
    """`tensors` keep their published names, which every version of transformers reads; its own names change."""

    name: str
    config: dict[str, Any]
    mean: list[float]
    std: list[float]
    tensors: dict[str, Tensor]


def import_transformers() -> ModuleType:
    try:
        import transformers
    except ImportError as error:
        raise MissingExtraError(f"a backbone needs the extra 'backbone' ({error}): pip install transformers") from error
    return transformers


@contextmanager
def quiet() -> Iterator[None]:
    """Without the progress bars of transformers and the Hub, and the report of unused weights."""
    logging = import_transformers().logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


def read_checkpoint(name: StrPath) -> Checkpoint:
    """From the folder `name` if there is one, and else from the Hub. A model's type is checked before its download."""
    with quiet():
        folder = _fetch(name, ["config.json", "preprocessor_config.json"])
    published = _read_json(folder / "config.json")
    config = _vision_config(published)
    with nullcontext() if sys.stderr.isatty() else quiet():
        files = sorted(_fetch(name, ["model*.safetensors"]).glob("model*.safetensors"))
    files = [file for file in files if re.fullmatch(r"model(-\d+-of-\d+)?", file.stem)]
    if not files:
        raise ValueError("it has no model.safetensors, and weights are read from no other format")
    try:
        tensors = {key: tensor for file in files for key, tensor in safetensors.torch.load_file(file).items()}
    except (safetensors.SafetensorError, OSError) as error:
        raise ValueError(f"its weights are damaged ({error})") from error
    if "model_type" not in published:
        tensors = from_timm_names(tensors)
    # Copies, because the file is mapped and may be replaced while the model lives.
    tensors = {key: each.float().clone() if each.is_floating_point() else each.clone() for key, each in tensors.items()}
    processor = folder / "preprocessor_config.json"
    pixels = _read_json(processor) if processor.exists() else {}
    mean, std = pixels.get("image_mean") or _IMAGENET_MEAN, pixels.get("image_std") or _IMAGENET_STD
    return Checkpoint(
        folder.resolve().name if folder == Path(name).expanduser() else str(name), config, mean, std, tensors
    )


def from_timm_names(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """A ResNet's weights, under the names that transformers gives them."""
    for pattern, replacement in _TIMM_NAMES.items():
        tensors = {re.sub(pattern, replacement, key): tensor for key, tensor in tensors.items()}
    return tensors


def _fetch(name: StrPath, patterns: list[str]) -> Path:
    from huggingface_hub import errors, snapshot_download

    path = Path(name).expanduser()
    if path.is_dir() and str(name):
        return path
    if path.is_file():
        raise ValueError("it is a file; give the folder that holds config.json and model.safetensors")
    try:
        return Path(snapshot_download(str(name), allow_patterns=patterns))
    except errors.HFValidationError as error:
        raise ValueError("it is neither a folder nor a model's name, such as facebook/dinov2-small") from error
    except Exception as error:  # the Hub's client, its HTTP library and its downloader each raise their own
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(
            "it is not a folder, and its download from the Hugging Face Hub failed. "
            f"Check the name and the connection, and log in if the model is gated or private ({cause})"
        ) from error


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise ValueError(f"its {path.name} cannot be read ({error})") from error


def _vision_config(config: dict[str, Any]) -> dict[str, Any]:
    kind = str(config.get("model_type") or f"timm's {config.get('architecture')}")
    if kind in ("clip", "siglip"):
        return {**config.get("vision_config", {}), "model_type": f"{kind}_vision_model"}
    if kind.removeprefix("timm's ") in _TIMM_RESNETS:
        return {"model_type": "resnet", **_TIMM_RESNETS[config["architecture"]]}
    check_model_type(kind)
    return config


def check_model_type(kind: str) -> None:
    if kind not in MODEL_TYPES:
        known = ", ".join(sorted(each.removesuffix("_vision_model") for each in MODEL_TYPES))
        raise ValueError(f"its type, {kind}, is not one of these: {known}, and timm's {', '.join(_TIMM_RESNETS)}")
