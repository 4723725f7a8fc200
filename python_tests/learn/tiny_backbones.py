"""Untrained models of a few thousand weights, saved as the Hugging Face Hub holds them."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

_TRANSFORMER = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
_STAGES = {"hidden_sizes": [4, 8, 8, 8], "depths": [1, 1, 1, 1]}
_SWIN = {"embed_dim": 8, "depths": [1, 1], "num_heads": [1, 1], "image_size": 32, "window_size": 4}
SETTINGS = {
    **dict.fromkeys(["beit", "clip_vision_model", "deit", "dinov2", "dinov2_with_registers"], _TRANSFORMER),
    **dict.fromkeys(["dinov3_vit", "ijepa", "siglip_vision_model", "vit", "vit_msn"], _TRANSFORMER),
    **dict.fromkeys(["convnext", "convnextv2", "dinov3_convnext"], _STAGES),
    **dict.fromkeys(["swin", "swinv2"], _SWIN),
    "bit": {"embedding_size": 8, "hidden_sizes": [32, 32], "depths": [1, 1], "num_groups": 2},
    "efficientnet": {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128},
    "mobilenet_v2": {"depth_multiplier": 0.25},
    "regnet": {"embedding_size": 4, "groups_width": 4, **_STAGES},
    "resnet": {"embedding_size": 4, "layer_type": "basic", **_STAGES},
    "clip": {"vision_config": _TRANSFORMER, "text_config": _TRANSFORMER},
}


def save_tiny(kind, folder, seed=0, **options):
    """Returns the model."""
    torch.manual_seed(seed)
    model = transformers.AutoModel.from_config(transformers.CONFIG_MAPPING[kind](**SETTINGS[kind])).eval()
    model.save_pretrained(folder, **options)
    return model
