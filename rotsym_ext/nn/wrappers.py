"""Make any module invariant or equivariant to rotations, by pooling over turned views."""

from collections.abc import Iterable
from typing import Any, ClassVar

from torch import Tensor, nn

from ..arguments import whole_number
from ..ops.options import Angles, Fill, Views, check_finite, parse_views
from .chunks.channels_last import precise_batch_norm
from .chunks.passes import run_in_chunks
from .chunks.schedule import plan
from .chunks.trials import Trials, is_eager
from .further_arguments import Declared, check_declared, with_roles
from .views.calls import keywords, parse_call
from .views.fusion import describe_route, run_module
from .views.pooling import REDUCTIONS, Pooling
from .wrapping import Wrapping


class _OverViews(Wrapping):
    _TURN_BACK: ClassVar[bool]

    def __init__(
        self,
        module: nn.Module,
        angles: Angles = 8,
        *,
        flip: bool = False,
        reduce: str = "mean",
        interpolation: str = "bilinear",
        expand: bool = False,
        fill: Fill = "reflect",
        memory_budget: int | None = None,
        arguments: Declared | None = None,
    ) -> None:
        super().__init__(module)
        views = parse_views(angles, flip, expand, fill, interpolation)
        check_finite(views.angles)
        self.angles = views.angles if isinstance(angles, Iterable) else len(views.angles)
        self.flip, self.expand, self.fill = views.flip, views.expand, keywords(views)["fill"]
        self.reduce, self.interpolation = reduce, interpolation
        self.memory_budget = memory_budget
        if arguments is not None:
            check_declared(module, arguments)
        self.arguments = dict(arguments or {})
        self._trials = Trials()
        self._views()

    def forward(self, images: Tensor | None = None, *args: Any, **kwargs: Any) -> Any:
        call = parse_call(images, args, kwargs, self._views())
        pooling = Pooling(call, self.reduce, self._TURN_BACK)
        if args or call.kwargs:
            call = with_roles(self.module, pooling, self.arguments, self._trials)
            pooling = pooling._replace(call=call)
        if call.views.expand:
            pooling = pooling._replace(call=call._replace(padding=self._trials.padding(self.module, pooling)))
        try:
            return self._pooled(pooling)
        except RuntimeError as error:
            (height, width), (rows, cols) = call.images.shape[2:], pooling.call.canvas()
            if "Output size is too small" in str(error):
                raise ValueError(f"pooling leaves no position in a {height}×{width} image: {error}") from error
            if type(error) is RuntimeError and (rows, cols) != (height, width):
                hint = f"The module got the {height}×{width} images on a canvas of {rows}×{cols}, so that they can turn"
                raise RuntimeError(f"{error}\n{hint}") from error
            raise

    def _pooled(self, pooling: Pooling) -> Any:
        if is_eager(pooling.call.images):
            pooling, schedule, has_batch_norm = plan(self.module, pooling, self._trials, self.memory_budget)
            if schedule is not None:
                return run_in_chunks(self.module, pooling, schedule)
            if has_batch_norm and pooling.call.channels_last:
                with precise_batch_norm():
                    return pooling.of_output(run_module(self.module, pooling.call, None))
        return pooling.of_output(run_module(self.module, pooling.call, None))

    def extra_repr(self) -> str:
        names = ("angles", "flip", "reduce", "interpolation", "expand", "fill", "memory_budget", "arguments")
        options = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return "\n".join([options, *describe_route(self.module)])

    def _views(self) -> Views:
        """The options are attributes that may change between calls, so each call checks them."""
        if self.reduce not in REDUCTIONS:
            raise ValueError(f'reduce must be "mean", "max" or "logmeanexp", got {self.reduce!r}')
        if self.memory_budget is not None:
            whole_number("memory_budget", self.memory_budget, 1, 2**63)
        return parse_views(self.angles, self.flip, self.expand, self.fill, self.interpolation)


class Invariant(_OverViews):
    """Run `module` on turned views of (N, C, H, W) images, and pool each of its outputs over the views.

    The wrapper shares the module's parameters, and its state dict has the module's keys.

    Args:
        angles, flip, interpolation, expand, fill: the views, as in `rotate`.
        reduce: "mean", "max" or "logmeanexp".
        memory_budget: bytes of activations, past which the views run in chunks. See docs/wrappers.md for the default.
        arguments: for a further argument's name, whether to "share" its tensors among all views, "repeat" their rows
            for each image's views, or "rotate" their maps with the images. Needed only where a call asks for it.
    """

    _TURN_BACK = False


class Equivariant(_OverViews):
    """Run `module` on turned views of (N, C, H, W) images, turn its maps back, and pool them over the views.

    The options are those of `Invariant`, which also pools the outputs that are no maps.
    """

    _TURN_BACK = True
