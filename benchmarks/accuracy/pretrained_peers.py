"""What people with a few hundred labels use instead: a linear probe on DINOv2, and a fine-tuned ResNet-18.

Both take files and shrink the whole frame. They share no code with the estimator, but for the names of the weights.
"""

import math
from pathlib import Path

import numpy as np
import torch
from augment import augment
from huggingface_hub import hf_hub_download
from joblib import Memory
from PIL import Image
from safetensors.torch import load_file
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor, nn
from transformers import AutoModel, ResNetConfig, ResNetForImageClassification

from rotsym_ext.learn.backbone.checkpoint import from_timm_names

BATCH_SIZE = 20
EPOCHS = 15
IMAGENET_MEAN, IMAGENET_STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)


def read(paths: list[Path], side: int) -> Tensor:
    pictures = [Image.open(path).convert("RGB").resize((side, side), Image.Resampling.BICUBIC) for path in paths]
    return (torch.from_numpy(np.array(pictures)).permute(0, 3, 1, 2) / 255 - IMAGENET_MEAN) / IMAGENET_STD


@torch.no_grad()
def dino_features(paths: list[Path]) -> np.ndarray:
    """The class token and the mean of the others, at 224 px."""
    model, features = AutoModel.from_pretrained("facebook/dinov2-small"), []
    for start in range(0, len(paths), BATCH_SIZE):
        tokens = model(read(paths[start : start + BATCH_SIZE], 224)).last_hidden_state
        features.append(torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1))
    return torch.cat(features).numpy()


class Probe:
    """Draws no random numbers. `cache` keeps the test images' features, which are no part of the fit's time."""

    def __init__(self, cache: Memory) -> None:
        self.cache = cache

    def fit(self, paths: list[Path], labels: np.ndarray) -> "Probe":
        search = GridSearchCV(LogisticRegression(max_iter=1000), {"C": np.logspace(-3, 2, 6)}, scoring="neg_log_loss")
        self.head = make_pipeline(StandardScaler(), search).fit(dino_features(paths), labels)
        return self

    def predict_proba(self, paths: list[Path]) -> np.ndarray:
        return self.head.predict_proba(self.cache.cache(dino_features)(paths))


def pretrained_resnet(classes: int) -> nn.Module:
    config = ResNetConfig(hidden_sizes=[64, 128, 256, 512], depths=[2] * 4, layer_type="basic", num_labels=classes)
    weights = from_timm_names(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    network = ResNetForImageClassification(config)
    network.resnet.load_state_dict({name: tensor for name, tensor in weights.items() if not name.startswith("fc.")})
    return network.to(memory_format=torch.channels_last)


class FineTunedResNet:
    def __init__(self, flip: bool, seed: int) -> None:
        self.flip, self.seed = flip, seed

    def fit(self, paths: list[Path], labels: np.ndarray) -> "FineTunedResNet":
        torch.manual_seed(self.seed)
        images, targets = read(paths, 112), torch.from_numpy(labels)
        self.network = pretrained_resnet(int(labels.max()) + 1).train()
        optimiser = torch.optim.AdamW(self.network.parameters(), weight_decay=0.05, fused=True)
        steps = EPOCHS * math.ceil(len(images) / BATCH_SIZE)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 2e-3, total_steps=steps)
        for _ in range(EPOCHS):
            for rows in torch.randperm(len(images)).split(BATCH_SIZE):
                logits = self._logits(augment(images[rows], self.flip))
                optimiser.zero_grad()
                nn.functional.cross_entropy(logits, targets[rows], label_smoothing=0.1).backward()
                optimiser.step()
                schedule.step()
        self.network.eval()
        return self

    @torch.no_grad()
    def predict_proba(self, paths: list[Path]) -> np.ndarray:
        """The mean over four quarter turns."""
        batches = read(paths, 112).split(BATCH_SIZE)
        turns = [torch.cat([self._logits(batch.rot90(turn, (2, 3))) for batch in batches]) for turn in range(4)]
        return torch.stack(turns).softmax(2).mean(0).numpy()

    def _logits(self, images: Tensor) -> Tensor:
        return self.network(images.contiguous(memory_format=torch.channels_last)).logits
