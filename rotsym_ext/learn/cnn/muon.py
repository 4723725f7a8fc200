"""The estimator's optimiser: Muon (Jordan et al. 2024) for weight matrices, and Adam for the rest."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor, nn

from ..training import Recipe
from ..training.optimisers import Adam

MOMENTUM = 0.9
RATE_FACTOR = 18.0  # Muon's learning rate over Adam's
_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
_ITERATIONS = 4


class Muon:
    """Steps along the orthogonalised gradient of each of `matrices`, and holds each at its starting norm.

    The fixed norm does for the fused op's layers what batch norm, which they cannot have, does elsewhere.
    `torch.optim.Muon` takes no kernels, and iterates in bfloat16, which most CPUs emulate slowly.
    """

    def __init__(self, parameters: list[nn.Parameter], recipe: Recipe, matrices: Collection[Tensor]) -> None:
        self.parameters = parameters
        self.adam = Adam(parameters, recipe)
        self.states = {
            index: (torch.zeros_like(parameter), parameter.detach().norm())
            for index, parameter in enumerate(parameters)
            if any(parameter is matrix for matrix in matrices)
        }

    def step(self, gradients: Sequence[Tensor | None], rate: Tensor) -> None:
        self.adam.step([None if index in self.states else slope for index, slope in enumerate(gradients)], rate)
        step = -RATE_FACTOR * rate
        for index, (momentum, norm) in self.states.items():
            parameter, gradient = self.parameters[index], gradients[index]
            if gradient is not None:
                momentum.lerp_(gradient, 1 - MOMENTUM)
                parameter.addcmul_(orthogonalise(gradient.lerp(momentum, MOMENTUM)), step)
                parameter.mul_(norm / parameter.norm())


def orthogonalise(update: Tensor) -> Tensor:
    """Bring the singular values of `update`, flattened after its first dimension, near 1."""
    matrix = update.flatten(1)
    tall = matrix.shape[0] > matrix.shape[1]
    matrix = (matrix.T if tall else matrix) / (matrix.norm() + 1e-12)
    linear, cubic, quintic = _NEWTON_SCHULZ
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear)
    return (matrix.T if tall else matrix).reshape(update.shape)
