from typing import Any

compiler: str
FRACTION_BITS: int
MAX_KERNEL: int
CPU_COEFFICIENTS: list[float]
cuda_architectures: str
cuda: Any  # only in builds with CUDA kernels

class View:
    def __init__(
        self, row: int, row_per_row: int, row_per_col: int, col: int, col_per_row: int, col_per_col: int, /
    ) -> None: ...

class Boundary:
    constant: Boundary
    edge: Boundary
    reflect: Boundary

class Canvas:
    def __init__(
        self,
        channels: int,
        height: int,
        width: int,
        rows: int,
        cols: int,
        boundary: Boundary,
        fills: list[float],
        bilinear: bool,
        /,
    ) -> None: ...

class Reduce:
    none: Reduce
    mean: Reduce
    max: Reduce

class Pool:
    none: Pool
    max: Pool
    avg: Pool

class Layer:
    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int, slope: float, pool: Pool, /) -> None: ...

class Output:
    maximum: Output
    maps: Output

class Plan:
    def __init__(
        self,
        canvas: Canvas,
        views: list[View],
        layers: list[Layer],
        groups: int,
        heads: int,
        bound: int,
        per_view: bool,
        output: Output,
        /,
    ) -> None: ...

class CpuRunner:
    def __init__(self, parallel_for: int, threads: int, doubles: bool, /) -> None: ...
    def forward(
        self,
        plan: Plan,
        batch: int,
        inputs: list[int],
        values: int,
        indices: int,
        activations: tuple[int, int] = ...,
        /,
    ) -> int: ...
    def backward(
        self,
        plan: Plan,
        batch: int,
        inputs: list[int],
        grad: int,
        indices: int,
        grads: list[int],
        activations: tuple[int, int],
        /,
    ) -> None: ...
    def activation_bytes(self, plan: Plan, batch: int, budget: int, /) -> int: ...
    def rotate(self, canvas: Canvas, views: list[View], batch: int, images: int, turned: int, /) -> None: ...
    def rotate_backward(self, canvas: Canvas, views: list[View], batch: int, grad: int, images: int, /) -> None: ...
    def unrotate(
        self,
        canvas: Canvas,
        views: list[View],
        angles: int,
        first: int,
        count: int,
        reduce: Reduce,
        backward: bool,
        batch: int,
        maps: int,
        results: int,
        winners: int,
        /,
    ) -> None: ...

class Layout:
    cheapest: Layout
    many_lanes: Layout
    one_lane: Layout

class BackwardTiles:
    cheapest: BackwardTiles
    by_winner: BackwardTiles
    dense_boxes: BackwardTiles
    sparse_boxes: BackwardTiles
    sparse_bands: BackwardTiles

class Algorithm:
    cheapest: Algorithm
    direct: Algorithm
    winograd: Algorithm
    row_pairs: Algorithm

class Saves:
    cheapest: Saves
    never: Saves
    always: Saves

class CpuCostSamples:
    def add_forward(self, runner: CpuRunner, plan: Plan, batch: int, /) -> None: ...
    def add_backward(self, runner: CpuRunner, plan: Plan, batch: int, grad: int, indices: int, /) -> None: ...
    def costs(self, coefficients: list[float], /) -> list[float]: ...

def override_cpu(
    layout: Layout, backward_tiles: BackwardTiles, algorithm: Algorithm, saves: Saves = ..., /
) -> None: ...
def cpu_targets() -> list[str]: ...
def cpu_target() -> str: ...
def set_cpu_target(name: str, /) -> None: ...
