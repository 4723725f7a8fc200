"""Trace the joint prediction of the CNN and a backbone back to places in the image."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from ... import ops
from ..cnn.evidence import Evidence, find_evidence
from ..cnn.frames import zoom
from ..cnn.network import Network
from .expert import Backbone
from .features import patches


@torch.no_grad()
def joint_evidence(backbone: Backbone, network: Network, frame: Tensor) -> Evidence:
    """Each expert's heat for their joint label in (C, side, side), times its vote. The angle is the CNN's."""
    picture = backbone.pictures(frame[None])
    size = picture.shape[-1]
    views = ops.rotate(picture, 4, flip=backbone.flip, expand=False)[0]
    states = [state.requires_grad_() for state in backbone.statistics.tokens(views)]
    cnn_logits, votes = network(frame[None])[0], backbone.votes
    with torch.enable_grad():
        logits = backbone.head(backbone.statistics.pool(states).mean(0))
        label = int((votes[0] * cnn_logits + votes[1] * logits).argmax())
        lead = (logits[label] - logits.mean()) * len(logits) / (len(logits) - 1)
        slopes = torch.autograd.grad(lead, states)
    maps = torch.stack([_gains(slope, state, size) for slope, state in zip(slopes, states, strict=True)]).sum(0)
    shares = ops.unrotate(maps[None], (size, size), 4, flip=backbone.flip, expand=False)[0, 0].relu()
    # The transpose of the zoom puts the crop back into the frame.
    (shares,) = torch.func.vjp(lambda plane: zoom(plane, backbone.crop, size), frame[0])[1](shares)
    own = votes[1] * lead.relu() * shares / shares.sum().clamp(min=1e-30)
    evidence = find_evidence(network, frame, label)
    heat = float(votes[0]) * evidence.heat + own.cpu().numpy()
    y, x = divmod(int(heat.argmax()), len(heat))
    return replace(evidence, heat=heat, x=float(x), y=float(y))


def _gains(slopes: Tensor, state: Tensor, size: int) -> Tensor:
    """(views, 1, size, size): what each token adds to the lead over an average one, to first order, as in Grad-CAM.

    Integrated gradients would take a hundred times as long.
    """
    grid = patches(state)
    gains = (patches(slopes) * (grid - grid.mean((1, 2), keepdim=True))).sum(3)[:, None]
    return nn.functional.interpolate(gains * gains[0].numel(), (size, size), mode="bilinear")
