"""All of a CNN's prediction as one torch module, from preprocessed images to probabilities."""

import torch
from torch import Tensor, nn

from ..cnn.inference import FittedNetwork, score_batch
from ..familiarity import without_confidence


class Predictor(nn.Module):
    """What `FittedClassifier.assess` does with images (N, C, side, side)."""

    def __init__(self, classifier: FittedNetwork) -> None:
        super().__init__()
        self.network, self.backbone = classifier.network_, classifier.backbone_
        self.familiarity = classifier.familiarity_

    def forward(self, images: Tensor) -> Tensor:
        logits, features, textures = score_batch(self.network, images, self.backbone)
        probabilities = logits.softmax(1)
        if self.familiarity is None:
            return probabilities
        unfamiliar = self.familiarity(features, textures)
        return torch.where(unfamiliar[:, None], without_confidence(probabilities), probabilities)
