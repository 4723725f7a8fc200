"""torch's random generators, as far as a module on one device draws from them."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


def generator_state(device: torch.device) -> bytes:
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    return torch.cat(states).numpy().tobytes()


@contextmanager
def seeded(device: torch.device, seed: int | None) -> Iterator[None]:
    """Draw from this seed, and leave the generators as they were. With None, do neither."""
    if seed is None:
        yield
        return
    others = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(others, device_type=device.type):
        torch.default_generator.manual_seed(seed)
        for other in others:
            torch.get_device_module(other).set_rng_state(torch.Generator(other).manual_seed(seed).get_state(), other)
        yield
