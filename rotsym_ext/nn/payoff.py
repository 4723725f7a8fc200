"""How much of a chain is faster on the kernels than in PyTorch."""

import torch

from .chain import Chain

# Input times output channels. PyTorch's GEMM runs wider layers as fast, and it need not recompute them for a gradient.
_WIDEST = 128 * 128


def worthwhile_part(chain: Chain) -> Chain:
    """The kernels gain by the maps that they need not store: those between layers, and those before pooling."""
    if not chain.layers:
        return chain
    weight = next(chain.layers[0].convolution.parameters(), None)
    if weight is None or weight.dtype not in (torch.float32, torch.float64):
        return _cut(chain, 0, "the kernels compute in float32 or float64")
    for count, layer in enumerate(chain.layers):
        if layer.convolution.in_channels * layer.convolution.out_channels > _WIDEST:
            chain = _cut(chain, count, "PyTorch is as fast on so wide a layer")
            break
    if chain.ends_in_maximum or not chain.layers:
        return chain
    if weight.is_cuda:
        return _cut(chain, 0, "on a GPU only a chain that ends in a global maximum gains")
    if len(chain.layers) == 1 and chain.layers[0].pool is None:
        return _cut(chain, 0, "one convolution without pooling gains nothing")
    return chain


def _cut(chain: Chain, layers: int, reason: str) -> Chain:
    return Chain(chain.start, chain.layers[:layers], False, reason)
