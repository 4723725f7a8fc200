"""Find the pages of a TIFF that make up its picture, and the axis that holds their channels."""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import tifffile

from .ome import OmeImage, own_images
from .picture import STACK_ADVICE, UnusableError, channels_first, check_size, unnamed_planes
from .tiff_checks import check_chain, check_segments, check_tags

Part = tifffile.TiffPage | tifffile.TiffPageSeries

_SIDE_IMAGES = ("Label", "Macro", "Map", "Overview", "Thumbnail")  # as tifffile names a slide scanner's
_ADVICE = "save each image, with its channels, in a file of its own"
_STACK_AXES = {"Z": "depth", "T": "time"}


@dataclass(frozen=True)
class Layout:
    """One image with all its channels, or several with one channel each."""

    parts: list[Part]
    masks: list[tifffile.TiffPage]
    kind: str  # what declares the axes: tifffile's kind of series, "ome", or "generic" for nothing
    ome_bits: int | None = None
    ome_axes: str = ""

    @property
    def key(self) -> tifffile.TiffPage:
        """The page whose tags describe the samples."""
        return self.parts[0].keyframe

    @property
    def shape(self) -> tuple[int, ...]:
        return self._arrange(np.broadcast_to(False, (len(self.parts), *self.parts[0].shape))).shape

    @property
    def stacked_along(self) -> str | None:
        """Depth or time, if the file says that its planes are either, or UNNAMED if they may be."""
        lengths = zip(self.parts[0].axes.upper(), self.parts[0].shape, strict=True)
        axes = self.ome_axes or [axis for axis, length in lengths if length > 1]
        unnamed = None if {"C", "S"} & set(axes) else unnamed_planes(self.shape[0])
        return next((_STACK_AXES[axis] for axis in axes if axis in _STACK_AXES), unnamed)

    def check(self) -> None:
        """Refuse, before anything is decoded, what is ambiguous, too large or not all there."""
        check_size(*self.shape)
        for part in self.parts:
            check_tags(part.keyframe)
            check_segments(part.keyframe, part.pages if isinstance(part, tifffile.TiffPageSeries) else [part])

    def read(self, nodata: float | None) -> np.ndarray:
        """(C, H, W). Sparse tiles hold `nodata`, or 0."""
        self.check()
        for part in self.parts:
            part.keyframe.nodata = nodata or 0  # tifffile itself rejects values such as -3.4e38 and "-9999.0"
        shape = self.parts[0].shape
        if len(self.parts) == 1:
            return self._arrange(self.parts[0].asarray().reshape(1, *shape))
        stack = np.empty((len(self.parts), *shape), self.key.dtype)
        for index, part in enumerate(self.parts):
            stack[index] = part.asarray().reshape(shape)
        return self._arrange(stack)

    def masked(self, shape: tuple[int, ...]) -> np.ndarray | None:
        """Where the mask pages are zero. There may be one plane for all channels, or one for each."""
        masks = [mask for mask in self.masks if (mask.imagelength, mask.imagewidth) == shape[1:]]
        if not masks:
            return None
        planes = Layout([*masks], [], "generic").read(None) == 0
        return planes if len(planes) == shape[0] else planes.any(axis=0)

    def _arrange(self, stack: np.ndarray) -> np.ndarray:
        """View the stacked parts as (C, H, W)."""
        named = zip("I" + self.parts[0].axes.upper(), stack.shape, strict=True)
        kept = [(axis, length) for axis, length in named if length > 1 or axis in "YX"]
        axes, stack = "".join(axis for axis, _ in kept), stack.reshape([length for _, length in kept])
        if len(axes) > 3:
            raise _several_images(axes)
        if len(axes) < 2:
            raise UnusableError("holds a list of numbers, not an image")
        if axes == "QYX" and self.kind == "shaped":  # an array whose axes were not named
            return channels_first(stack)
        if "Y" in axes and "X" in axes:
            stack = np.moveaxis(stack, (axes.index("Y"), axes.index("X")), (-2, -1))
        elif "C" in axes:
            stack = np.moveaxis(stack, axes.index("C"), 0)
        else:
            return channels_first(stack)
        stack = stack.reshape(-1, *stack.shape[-2:])
        undeclared = self.kind == "generic" and len(self.parts) > 1 and written_by_tifffile(self.key)
        if undeclared and channels_first(stack).shape != stack.shape:
            count, height, width = stack.shape
            raise UnusableError(
                f"may hold {count} channels of {width}×{height} or {width} channels of {height}×{count}; "
                'save it with its axes, such as metadata={"axes": "YXC"}'
            )
        return stack


def find_layout(tiff: tifffile.TiffFile) -> Layout:
    """Go by the OME-XML, or else by the series that tifffile finds declared, or else by each page's subfile type."""
    check_chain(tiff)
    check_tags(tiff.pages.first)
    images = own_images(tiff)
    layout = _ome_layout(tiff, images) if images else _series_layout(tiff) or _page_layout(tiff)
    if len({_description(part) for part in layout.parts}) > 1:
        raise UnusableError(f"holds several images, of different sizes or types; {_ADVICE}")
    return layout


def written_by_tifffile(page: tifffile.TiffPage) -> bool:
    return page.parent.pages.first.software.startswith("tifffile")


def _ome_layout(tiff: tifffile.TiffFile, images: list[OmeImage]) -> Layout:
    if len(images) > 1:
        raise UnusableError(f"holds several images (its OME-XML lists {len(images)}); {_ADVICE}")
    if len(images[0].axes) > 1:
        raise _several_images(images[0].axes)
    pages = _pages(tiff)
    return Layout([pages[index] for index in images[0].pages], _masks(pages), "ome", images[0].bits, images[0].axes)


def _series_layout(tiff: tifffile.TiffFile) -> Layout | None:
    kind = tiff.series[0].kind
    if kind in ("generic", "uniform") or (kind == "imagej" and _imagej_images(tiff) == 1):
        return None
    series = [part for part in tiff.series if not part.keyframe.is_subifd]
    parts: list[Part] = [part for part in series if kind == "shaped" or part.name not in _SIDE_IMAGES]
    return Layout(_pictures(parts), _masks([part.keyframe for part in series]), kind)


def _page_layout(tiff: tifffile.TiffFile) -> Layout:
    pages = _pages(tiff)
    if all(page.is_reduced for page in pages):  # as in TIFF/EP, the picture may hang under its thumbnail
        pages += [child.aspage() for child in pages[0].pages or ()]
    parts = _pictures([*pages])
    if (declared := _imagej_images(tiff)) > len(parts):
        raise OSError(f"it holds {len(parts)} of the {declared} images that it declares")
    return Layout(parts, _masks(pages), "generic")


def _imagej_images(tiff: tifffile.TiffFile) -> int:
    sizes = tiff.imagej_metadata or {}
    return max(sizes.get("images", 1), math.prod(sizes.get(axis, 1) for axis in ("channels", "slices", "frames")))


def _pages(tiff: tifffile.TiffFile) -> list[tifffile.TiffPage]:
    return [tiff.pages.get(index).aspage() for index in range(len(tiff.pages))]


def _is_mask(page: tifffile.TiffPage) -> bool:
    return page.is_mask or page.photometric == tifffile.PHOTOMETRIC.MASK


def _masks(pages: list[tifffile.TiffPage]) -> list[tifffile.TiffPage]:
    return [page for page in pages if _is_mask(page)]


def _pictures(parts: list[Part]) -> list[Part]:
    """Leave out masks, thumbnails and the lower levels of a pyramid."""
    parts = [part for part in parts if part.shape and not _is_mask(part.keyframe)]
    if not parts:
        raise UnusableError("holds a mask or metadata, but no picture")
    full_size = [part for part in parts if not part.keyframe.is_reduced]
    if not full_size:  # a level that was cut out of a pyramid keeps its mark
        largest = max(math.prod(part.shape) for part in parts)
        return [part for part in parts if math.prod(part.shape) == largest]
    # Older pyramid writers mark no level. Their pages are tiled, which those of an album are not.
    if all(_is_next_level(upper.keyframe, lower.keyframe) for upper, lower in pairwise(full_size)):
        return full_size[:1]
    return full_size


def _is_next_level(upper: tifffile.TiffPage, lower: tifffile.TiffPage) -> bool:
    sides = (upper.imagelength, lower.imagelength), (upper.imagewidth, lower.imagewidth)
    return upper.is_tiled and any(all(abs(long / factor - short) < 1 for long, short in sides) for factor in (2, 3, 4))


def _description(part: Part) -> tuple[object, ...]:
    return part.shape, part.dtype, part.keyframe.bitspersample, part.keyframe.photometric


def _several_images(axes: str) -> UnusableError:
    names = {**tifffile.TIFF.AXES_NAMES, "I": "page", "Q": "page", "S": "colour"}
    along = " × ".join(names.get(axis, axis) for axis in axes if axis not in "YX")
    return UnusableError(f"holds several images ({along}); keep its channels, and {STACK_ADVICE}")
