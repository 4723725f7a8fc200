"""The scattering network."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..arguments import whole_number
from .frames import ROUNDING, Frame
from .grids import Shape, Signals, grid_dims, map_signals, reflected
from .nonlinearities import ENVELOPES, NONLINEARITIES, POOLINGS, modulus, pool
from .paths import MAX_DEPTH, Path, check_request, plan_network
from .windows import Windows, apply_windows, band_grid, band_responses, low_spectra, output_grid

# Samples in one batch of band responses: a CPU's stay in its cache, and a GPU's hide the cost of launches.
CPU_CHUNK = 2**19
GPU_CHUNK = 2**24

Tables = dict[str, tuple[Tensor, Tensor]]
# From signals (rows, *grid), their full spectra if known, and their group, to (rows, ...).
Readout = Callable[[Tensor, Tensor | None, int, Tables], Tensor]


class Scattering(nn.Module):
    """Maps periodic signals `(..., *frame.shape)` to features `(..., len(self.paths), *self.grid)`.

    The leading dimensions may be any, such as `(N, C)`, `(N,)` or none. A NumPy array gives a NumPy array.

    The features are scaled so that their plain Euclidean norm is E2, whatever is shared or subsampled. With any
    options the map is 1-Lipschitz in that norm.

    Args:
        frame: the filters.
        depth: the length of the longest paths.
        paths: `"all"`, or `"energy"` for those that carry energy, with one band standing for each mirrored pair.
        subsample: compute each band, and the output, on a grid that just holds its frequencies. True unless
            `paths="all"`.
        oversampling: make the bands' grids this many times finer, which lowers the error of subsampling.
        nonlinearity: `"modulus"`, `"tanh"` or `"log"` (of the modulus, and of 1 more), `"relu"` (of the real part),
            or a 1-Lipschitz function from complex to real tensors, applied to each value.
        pooling: `"average"` or `"max"` after each non-linearity, over a sliding window of `pool_size` pixels a side.

    Attributes:
        paths: each feature's bands, as indices into `frame.bands`, by length and then lexicographically.
        grid: the shape of each feature.
    """

    order: Tensor
    gains: Tensor
    layers: Tensor

    def __init__(
        self,
        frame: Frame,
        depth: int = 2,
        paths: str = "energy",
        subsample: bool | None = None,
        *,
        oversampling: float = 1.0,
        nonlinearity: str | Callable[[Tensor], Tensor] = "modulus",
        pooling: str | None = None,
        pool_size: int = 3,
    ) -> None:
        super().__init__()
        if not isinstance(frame, Frame):
            raise TypeError(f"frame must be a Frame, such as spline_frame(shape) gives, got {type(frame).__name__}")
        if paths not in ("energy", "all"):
            raise ValueError(f"paths must be 'energy' or 'all', got {paths!r}")
        if not callable(nonlinearity) and nonlinearity not in NONLINEARITIES:
            raise ValueError(f"nonlinearity must be a function or one of {list(NONLINEARITIES)}, got {nonlinearity!r}")
        if pooling not in (None, *POOLINGS):
            raise ValueError(f"pooling must be None or one of {list(POOLINGS)}, got {pooling!r}")
        if not oversampling >= 1:
            raise ValueError(f"oversampling must be at least 1, got {oversampling!r}")
        self.shape = frame.shape
        self.depth = whole_number("depth", depth, 0, MAX_DEPTH)
        self.nonlinearity = nonlinearity if callable(nonlinearity) else NONLINEARITIES[nonlinearity]
        self.pooling = pooling
        self.pool_size = whole_number("pool_size", pool_size, 1, min(self.shape)) if pooling else pool_size

        every = paths == "all"
        subsample = not every if subsample is None else subsample
        envelope = self.nonlinearity in ENVELOPES
        self.grid = output_grid(frame.lowpass) if subsample else self.shape
        self._network = plan_network(frame, share_mirrors=not callable(nonlinearity), prune=envelope and not every)
        check_request(self._network.count(self.depth, with_twins=every), self.grid)

        # The grid of each group and, last, the input's.
        crop = subsample and envelope and pooling is None
        self._grids: list[Shape] = [
            band_grid(frame.bands[bands], self.grid, frame.spreads, oversampling) if crop else self.shape
            for bands in self._network.groups
        ] + [self.shape]
        self._real_output = bool((frame.lowpass - reflected(frame.lowpass, self.shape)).abs().max() < ROUNDING)
        self.windows = nn.ModuleDict(self._cut_windows(frame))
        self.paths = self._label_paths(every)

    def forward(self, signals: Signals) -> Signals:
        dims: Shape = grid_dims(self.shape)
        inverse = torch.fft.irfftn if self._real_output else torch.fft.ifftn

        def finish(spectra: Tensor, unit: Tensor) -> Tensor:
            features = inverse(spectra, s=self.grid, dim=dims, norm="forward")
            gains = (unit[:, None] * self.gains.to(unit))[(..., *[None] * len(dims))]
            return features.index_select(1, self.order.to(unit.device)).mul_(gains)

        return map_signals(lambda rows: self._run(rows, self._smooth, finish), signals, self.shape, self.order.device)

    def layer_energies(self, signals: Signals) -> Signals:
        """E2(f; m) for m from 0 to `depth`, over this network's paths: `(..., depth + 1)`."""

        def norms(rows: Tensor, spectra: Tensor | None, group: int, tables: Tables) -> Tensor:
            return rows.flatten(1).norm(dim=1) * (math.prod(self.grid) / math.prod(rows.shape[1:])) ** 0.5

        def finish(norms: Tensor, unit: Tensor) -> Tensor:
            norms = norms[:, self.order.to(unit.device)] * self.gains.to(unit)
            return (norms[:, None] * self.layers.to(unit.device)).norm(dim=2) * unit[:, None]

        return map_signals(lambda rows: self._run(rows, norms, finish), signals, self.shape, self.order.device)

    def total_energy(self, signals: Signals) -> Signals:
        """E1(f) up to this network's depth: one value for each signal."""
        return self.layer_energies(signals).sum(-1)

    def extra_repr(self) -> str:
        return f"shape={self.shape}, depth={self.depth}, paths={len(self.paths)}, grid={self.grid}"

    def _run(self, rows: Tensor, readout: Readout, finish: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        count = len(rows)
        if count == 0:  # FFTs refuse an empty batch
            rows = torch.cat([rows, rows.new_zeros(1, *self.shape)])
        tables = {name: windows.like(rows) for name, windows in self.windows.items() if isinstance(windows, Windows)}

        def transformed(chunk: Tensor) -> Tensor:
            # The modulus network is homogeneous, so it can run on signals of size 1, whose squares stay in range.
            unit = chunk.detach().abs().flatten(1).amax(1)
            unit = torch.where((unit > 0) & (self.nonlinearity is modulus), unit, 1)
            chunk = chunk / unit.view(-1, *[1] * len(self.shape))
            return finish(self._descend(chunk, -1, self.depth, readout, tables), unit)

        return _collected(transformed, self._chunks(rows, -1))[:count]

    def _descend(self, rows: Tensor, group: int, depth: int, readout: Readout, tables: Tables) -> Tensor:
        """The readout of signals `(rows, *grid)` and of all that they propagate to: `(rows, paths, ...)`."""
        dims = grid_dims(self.shape)
        followers = self._network.followers[group] if depth else []
        spectra = torch.fft.fftn(rows, dim=dims, norm="forward") if followers else None
        results = [readout(rows, spectra, group, tables)[:, None]]
        for follower in followers:
            assert spectra is not None
            whole = self._grids[group] == self._grids[follower] == self.shape
            responses = band_responses(spectra, *tables[self._band_key(group, follower)], whole=whole)
            propagated = self.nonlinearity(responses.flatten(0, 1))
            if self.pooling:
                propagated = pool(propagated, dims, self.pooling, self.pool_size)
            chunks = self._chunks(propagated, follower) if depth > 1 else [propagated]
            descend = functools.partial(self._descend, group=follower, depth=depth - 1, readout=readout, tables=tables)
            below = _collected(descend, chunks)
            results.append(below.view(len(rows), -1, *below.shape[2:]))
        return torch.cat(results, dim=1) if followers else results[0]

    def _smooth(self, rows: Tensor, spectra: Tensor | None, group: int, tables: Tables) -> Tensor:
        half = spectra is None and self._real_output
        if half:
            spectra = low_spectra(rows, self.grid)
        elif spectra is None:
            spectra = torch.fft.fftn(rows, dim=grid_dims(self.shape), norm="forward")
        return apply_windows(spectra, *tables[self._lowpass_key(group, half)])[:, 0]

    def _chunks(self, rows: Tensor, group: int) -> list[Tensor]:
        """Split signals so that a part's responses to each follower, and its features, fit in a chunk."""
        network = self._network
        sizes = [len(network.groups[each]) * math.prod(self._grids[each]) for each in network.followers[group]]
        if group == -1:
            sizes.append(len(self.paths) * math.prod(self.grid))
        most = max(1, (CPU_CHUNK if rows.is_cpu else GPU_CHUNK) // max(sizes, default=1))
        return [rows] if len(rows) <= most else list(rows.split(most))

    def _band_key(self, group: int, follower: int) -> str:
        return f"group {follower} from {self._grids[group]}"

    def _lowpass_key(self, group: int, half: bool) -> str:
        return f"lowpass from {'half of ' * half}{self._grids[group]}"

    def _cut_windows(self, frame: Frame) -> dict[str, Windows]:
        windows = {}
        for group, grid in enumerate(self._grids):
            for half in {False, self._real_output}:
                if (key := self._lowpass_key(group, half)) not in windows:
                    windows[key] = Windows(
                        frame.lowpass[None],
                        grid,
                        self.grid,
                        centred=True,
                        half_source=half,
                        half_target=self._real_output,
                    )
            for follower in self._network.followers[group]:
                if (key := self._band_key(group, follower)) not in windows:
                    windows[key] = Windows(frame.bands[self._network.groups[follower]], grid, self._grids[follower])
        return windows

    def _label_paths(self, every: bool) -> list[Path]:
        """List the output's paths, and record where each is among the computed ones and what it stands for."""
        twins = self._network.twins
        places = {path: place for place, path in enumerate(self._network.walk(self.depth))}
        if every:
            bands = range(len(twins))
            paths = [path for length in range(self.depth + 1) for path in itertools.product(bands, repeat=length)]
            copies = [1] * len(paths)
        else:
            paths = sorted(places, key=lambda path: (len(path), path))
            counts = Counter(twins)
            copies = [math.prod(counts[band] for band in path) for path in paths]
        order = torch.tensor([places[tuple(twins[band] for band in path)] for path in paths])
        gains = (torch.tensor(copies, dtype=torch.float64) * math.prod(self.shape) / math.prod(self.grid)).sqrt()
        layers = torch.tensor([len(path) for path in paths]) == torch.arange(self.depth + 1)[:, None]
        for name, table in {"order": order, "gains": gains, "layers": layers}.items():
            self.register_buffer(name, table, persistent=False)
        return paths


def _collected(function: Callable[[Tensor], Tensor], chunks: list[Tensor]) -> Tensor:
    """The function's results, concatenated. Unless autograd needs them, the parts are not all held at once."""
    first = function(chunks[0])
    if len(chunks) == 1:
        return first
    if first.requires_grad:
        return torch.cat([first, *map(function, chunks[1:])])
    whole = first.new_empty(sum(map(len, chunks)), *first.shape[1:])
    for index, chunk in enumerate(chunks):
        whole.narrow(0, index * len(first), len(chunk)).copy_(function(chunk) if index else first)
    return whole
