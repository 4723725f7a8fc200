"""Trace the joint prediction of the CNN and a backbone back to places in the image."""

from dataclasses import replace

import torch
from scipy.ndimage import gaussian_filter
from torch import Tensor, nn

from ... import ops
from ..cnn.evidence import Evidence, find_evidence
from ..cnn.frames import zoom
from ..cnn.network import Network
from .expert import Backbone
from .features import patches

_BLUR = 1 / 16  # of the crop's side: half a token


@torch.no_grad()
def joint_evidence(backbone: Backbone, network: Network, frame: Tensor) -> Evidence:
    """Each expert's heat for their joint label in (C, side, side), times its vote. The angle is the CNN's."""
    picture = backbone.pictures(frame[None])
    size = picture.shape[-1]
    views = ops.rotate(picture, 4, flip=backbone.flip, expand=False)[0]
    states = [state.requires_grad_() for state in backbone.statistics.tokens(views)]
    cnn_logits, votes = network(frame[None])[0], backbone.votes
    with torch.enable_grad():
        features, layout = backbone.statistics.pool(states).mean(0), backbone.statistics.layout
        # The layout's slopes are the same all over a quadrant, whatever is there, so they would only draw a square.
        logits = backbone.head(torch.cat([features[:-layout], features[-layout:].detach()]))
        label = int((votes[0] * cnn_logits + votes[1] * logits).argmax())
        lead = (logits[label] - logits.mean()) * len(logits) / (len(logits) - 1)
        slopes = torch.autograd.grad(lead, states)
    maps = torch.stack([_gains(slope, state, size) for slope, state in zip(slopes, states, strict=True)]).sum(0)
    shares = ops.unrotate(maps[None], (size, size), 4, flip=backbone.flip, expand=False)[0, 0]
    shares = shares.new_tensor(gaussian_filter(shares.cpu().numpy(), size * _BLUR))
    shares = (shares - shares.median()).relu()  # every token has some
    # The transpose of the zoom puts the crop back into the frame.
    (shares,) = torch.func.vjp(lambda plane: zoom(plane, backbone.crop, size), frame[0])[1](shares)
    own = votes[1] * lead.relu() * shares / shares.sum().clamp(min=1e-30)
    evidence = find_evidence(network, frame, label)
    heat = float(votes[0]) * evidence.heat + own.cpu().numpy()
    y, x = divmod(int(heat.argmax()), len(heat))
    return replace(evidence, heat=heat, x=float(x), y=float(y))


def _gains(slopes: Tensor, state: Tensor, size: int) -> Tensor:
    """(views, 1, size, size): what each token's features add to the lead over an average token's, to first order.

    Only gains count. With losses too, the class of the smallest objects would have its evidence around them.
    Integrated gradients would take dozens of passes.
    """
    grid = patches(state)
    gains = (patches(slopes) * (grid - grid.mean((1, 2), keepdim=True))).relu().sum(3)[:, None]
    return nn.functional.interpolate(gains * gains[0].numel(), (size, size), mode="bilinear")
