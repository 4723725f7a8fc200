"""Build a checkpoint's network. The checkpoint may come from a stranger, so its settings are not trusted."""

import dataclasses
import inspect
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...files import StrPath
from .checkpoint import Checkpoint, check_model_type, import_transformers, quiet, read_checkpoint

# Twice the side costs four times as much, and classified no better.
_PATCHES, _LEAST_PATCH, _USUAL_SIDE, _MOST_SIDE = 8, 14, 128, 224
_MAX_LAYERS, _MAX_SETTING = 64, 2**15
_LAYER_COUNTS = re.compile(r"num_hidden_layers|depth|repeats")
# What building a network, and running it on one image, may each allocate: these values, and so many for each stored.
_FREE_VALUES, _VALUES_PER_STORED = 2**24, 4
_LEAST_COST = 2**10  # of a tensor, which bounds their number


class Pretrained(nn.Module):
    """From RGB images (N, 3, side, side) in 0 to 1, to the hidden states of a frozen transformers model."""

    mean: Tensor
    std: Tensor

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        transformers = import_transformers()
        check_model_type(checkpoint.config["model_type"])
        try:
            for name in ("mean", "std"):
                values = torch.tensor(getattr(checkpoint, name), dtype=torch.float32)
                self.register_buffer(name, values.expand(3).reshape(3, 1, 1))
            with quiet(), torch.random.fork_rng(devices=[]):
                config = _plain_config(checkpoint.config)
                kind = transformers.MODEL_MAPPING[type(config)]
                self._adapt_to(kind, config)
                self._check_size(kind, config, sum(tensor.numel() for tensor in checkpoint.tensors.values()))
                self.model, report = kind.from_pretrained(
                    None,
                    config=config,
                    state_dict=dict(checkpoint.tensors),
                    dtype=torch.float32,
                    use_kernels=False,  # they would be downloaded
                    output_loading_info=True,
                    **self.options,
                )
        except Exception as error:  # transformers raises all kinds for settings that do not fit
            raise ValueError(f"its network cannot be built ({' '.join(str(error).split())[:300]})") from error
        # The hidden states come before any last norm or pooling.
        missing = sorted(key for key in report["missing_keys"] if not re.match(r"pooler|layernorm|.*mask_token", key))
        if missing:
            raise ValueError(f"{len(missing)} of its weights are missing, such as {missing[0]}")
        used = {key: tensor for key, tensor in checkpoint.tensors.items() if key not in report["unexpected_keys"]}
        self.checkpoint = dataclasses.replace(checkpoint, tensors=used)
        self.requires_grad_(False).eval()
        if not self(self.mean.expand(1, 3, self.side, self.side))[-1].isfinite().all():
            raise ValueError("its network gives values that are not finite")

    def __reduce__(self) -> tuple[Any, ...]:
        """transformers leaves hooks on a model that cannot be pickled. A copy is on the CPU."""
        return type(self), (self.checkpoint,)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return self.model((images - self.mean) / self.std, **self.call_options).hidden_states

    def _adapt_to(self, kind: Any, config: Any) -> None:
        patch = getattr(config, "patch_size", 16)
        patch = patch if isinstance(patch, int) else patch[0]
        self.side = _USUAL_SIDE if patch < _LEAST_PATCH else min(_PATCHES * patch, _MOST_SIDE)
        if hasattr(config, "window_size"):  # Swin's last map must fill a window
            self.side = config.image_size
        self.options = _accepted(kind, add_pooling_layer=False)
        self.call_options = {"output_hidden_states": True, "return_dict": True}
        self.call_options |= _accepted(kind.forward, interpolate_pos_encoding=True)

    def _check_size(self, kind: Any, config: Any, stored: int) -> None:
        """Build and run the network without memory, so that a small file cannot claim much."""
        limit = _FREE_VALUES + _VALUES_PER_STORED * stored
        with torch.device("meta"), torch.no_grad():
            with _AllocationLimit(limit):
                model = kind(config, **self.options).eval()
            with _AllocationLimit(limit):
                model(torch.empty(1, 3, self.side, self.side), **self.call_options)


def load_backbone(name: StrPath) -> Pretrained:
    """From a folder or the Hugging Face Hub. Whatever fails raises a ValueError that names the backbone."""
    try:
        return Pretrained(read_checkpoint(name))
    except ValueError as error:
        raise ValueError(f"cannot use the backbone '{name}': {error}") from error


class _AllocationLimit(TorchFunctionMode):
    """Counts the values of every tensor that is not a view or an argument."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self.left = limit

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if isinstance(result, Tensor):
            given = (each.untyped_storage() for each in (*args, *kwargs.values()) if isinstance(each, Tensor))
            if not any(storage is result.untyped_storage() for storage in given):
                self.left -= max(result.numel(), _LEAST_COST)
        if self.left < 0:
            raise ValueError("its settings ask for far more memory than its weights hold")
        return result


def _plain_config(settings: dict[str, Any]) -> Any:
    """With only the architecture's own settings. Those common to all models can name code, kernels and files."""
    transformers = import_transformers()
    kind = transformers.CONFIG_MAPPING[settings["model_type"]]
    own = _accepted(kind, **settings).keys() - inspect.signature(transformers.PreTrainedConfig).parameters.keys()
    own = {key for key in own if not key.startswith(("_", "out_features", "out_indices"))}
    for key in own:
        values = settings[key] if isinstance(settings[key], list) else [settings[key]]
        limit = _MAX_LAYERS if _LAYER_COUNTS.search(key) and key != "depthwise_padding" else _MAX_SETTING
        small = (each is None or isinstance(each, str) or abs(each) <= limit for each in values)
        if len(values) > _MAX_LAYERS // 4 or not all(small):
            raise ValueError(f"the setting {key} is too large")
    return kind(**{key: settings[key] for key in own})


def _accepted(function: Callable[..., Any], /, **options: Any) -> dict[str, Any]:
    names = inspect.signature(function).parameters
    return {name: value for name, value in options.items() if name in names}
