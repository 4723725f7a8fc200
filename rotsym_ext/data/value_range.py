"""The scale of a model's pixel values, and how images that were stored on another scale are brought to it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

_BYTE = 255
_HOT_ROWS = 2  # that one stray pixel can reach once an image is resized
# Images are on the model's scale if their peak is near those of the training images, or within a factor of the
# typical one that leaves out a change of four bits.
_NEAR, _OTHER_SCALE = 1.5, 6.0
# A 16-bit type may hold a camera's 12 or 14 bits, which cannot be told from a dim picture. Shares of the type's range:
_TWELVE_BITS, _FOURTEEN_BITS = 1 / 16, 1 / 4


class Encoding(NamedTuple):
    """How pixels were stored, and how they are held.

    `full` is the largest number of an integer type of up to 16 bits, and None for other types. `declared` is the
    largest that the file says is in use. `step` is the value at which a stored 1 is held.
    """

    full: int | None = None
    declared: int | None = None
    step: float = 1.0

    @classmethod
    def of_file(cls, full: int | None, declared: int | None) -> "Encoding":
        """Files are held as fractions of their type's range, so up to 8 bits all are alike."""
        if full is None:
            return cls()
        return cls(full, declared, 1 / full) if full > _BYTE else cls(_BYTE, None, 1 / _BYTE)

    @classmethod
    def of_array(cls, dtype: np.dtype) -> "Encoding":
        return cls(int(np.iinfo(dtype).max)) if dtype.kind in "iu" and dtype.itemsize <= 2 else cls()

    @property
    def is_8_bit(self) -> bool:
        """Such images use their type's whole range, so their scale is never in doubt."""
        return self.full == _BYTE

    @property
    def white(self) -> float:
        """The held value of the type's full scale, which for floats is 1 by custom."""
        return self.step * (self.full or 1)

    @property
    def used(self) -> float:
        """The held value of the declared full scale."""
        return self.step * (self.declared or self.full or 1)

    def describe(self, low: float, high: float) -> str:
        bits = (self.declared or self.full or 0).bit_length()
        kind = f" ({bits}-bit)" if bits else ""
        return f"values from {_number(low / self.step)} to {_number(high / self.step)}{kind}"


class Extremes(NamedTuple):
    """Each image's lowest and highest value, without a stray hot or dead pixel."""

    low: np.ndarray
    high: np.ndarray

    @classmethod
    def of(cls, images: np.ndarray) -> "Extremes":
        """For (n, C, H, W). Rows and columns both have a say, so quarter turns and mirrors change nothing."""
        lows, highs = images.min(axis=1), images.max(axis=1)
        low = np.minimum(*(_past_strays(lows.min(axis=axis), 1) for axis in (1, 2))).astype(np.float64)
        high = np.maximum(*(_past_strays(highs.max(axis=axis), -1) for axis in (1, 2))).astype(np.float64)
        speck = low >= high  # nothing else is in the image
        low[speck], high[speck] = lows[speck].min(axis=(1, 2)), highs[speck].max(axis=(1, 2))
        return cls(low, high)

    @classmethod
    def in_batches(cls, images: np.ndarray) -> "Extremes":
        """`of`, in bounded memory."""
        parts = np.array_split(images, min(len(images), math.ceil(images.size / 2**20)))
        return cls(*map(np.concatenate, zip(*map(cls.of, parts), strict=True)))

    def at(self, rows: np.ndarray) -> "Extremes":
        return Extremes(self.low[rows], self.high[rows])

    @property
    def peak(self) -> np.ndarray:
        return np.maximum(-self.low, self.high)


@dataclass(frozen=True)
class ValueRange:
    """The training images' encoding, their extremes, and the dimmest and the median of their peaks.

    `typical` is None where no peaks are on record. Images are then taken as they are, if within the extremes.
    """

    encoding: Encoding
    low: float
    high: float
    dimmest: float = 0.0
    typical: float | None = None

    @classmethod
    def of(cls, extremes: Extremes, encoding: Encoding) -> "ValueRange":
        peaks = extremes.peak[extremes.peak > 0]
        if not len(peaks):
            return cls(encoding, -math.inf, math.inf)
        return cls(encoding, *map(float, (extremes.low.min(), extremes.high.max(), peaks.min(), np.median(peaks))))

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "ValueRange":
        return cls(**{**fields, "encoding": Encoding(*fields["encoding"])})

    def factors(self, extremes: Extremes, given: Encoding, *, same_units: bool = False) -> np.ndarray:
        """What brings each image to this scale, or NaN if nothing is known to.

        With `same_units`, as for arrays, equal numbers are first taken to mean the same whatever their types.
        """
        factors = np.full(len(extremes.low), np.nan)
        for factor, fits in self._conversions(extremes, given, same_units):
            blank = (extremes.low == extremes.high) & (extremes.peak * factor <= self.encoding.white)
            factors[np.isnan(factors) & (fits | blank)] = factor
        return factors

    def refusal(self, name: str, extremes: Extremes, given: Encoding, others: str) -> ValueError:
        own = self.encoding.describe(self.low, self.high)
        if self.typical is None:
            own = f"values {'of about' if math.isfinite(self.high) else 'far beyond'} 0 to 1"
        theirs = given.describe(extremes.low.min(), extremes.high.max())
        return ValueError(f"{name}: has {theirs}, but {others} have {own}; put them all on one scale")

    def _conversions(self, extremes: Extremes, given: Encoding, same_units: bool) -> Iterator[tuple[float, np.ndarray]]:
        """Each factor that the two encodings allow, the likeliest first, with the images that it would suit."""
        own, peak, top = self.encoding, extremes.peak, max(-self.low, self.high)
        counts, fractions, declared = own.step / given.step, own.white / given.white, own.used / given.used
        if self.typical is None:
            yield fractions, np.full(len(peak), math.isfinite(top)) if given.full else peak <= top
            return
        near, plausible = (lambda f, wide=wide: self._suits(extremes, f, wide) for wide in (False, True))
        if own.declared and given.declared:
            yield declared, plausible(declared)
        if own.full == given.full:
            yield counts, plausible(counts) | own.is_8_bit
            yield declared, near(declared)
            return
        # Counts can be the same only if each type could hold the other's.
        holds = (top / own.step <= _NEAR * (given.full or math.inf)) & (
            peak / given.step <= _NEAR * (own.full or math.inf)
        )
        if same_units or min(own.full or 0, given.full or 0) > _BYTE:
            yield counts, holds & plausible(counts)
        if own.full and given.full:
            own_known = own.full <= _BYTE or bool(own.declared) or top > _FOURTEEN_BITS * own.white
            given_known = (given.full <= _BYTE or bool(given.declared)) | (peak > _TWELVE_BITS * given.white)
            yield declared, own_known & given_known & near(declared)
            return
        yield fractions, plausible(fractions)
        yield declared, near(declared)
        if given.full:
            yield counts, holds & near(counts)

    def _suits(self, extremes: Extremes, factor: float, wide: bool) -> np.ndarray:
        assert self.typical is not None
        top = max(-self.low, self.high)
        margin = max(_NEAR, (top / self.dimmest) ** 0.2)  # peaks that vary widely also stray further
        least, most = self.dimmest / margin, top * margin
        if wide:
            least, most = min(least, self.typical / _OTHER_SCALE), max(most, self.typical * _OTHER_SCALE)
        shifted = (self.low >= 0) & (extremes.low * factor < -self.typical / 2)  # as by standardising
        return (least <= extremes.peak * factor) & (extremes.peak * factor <= most) & ~shifted


def _past_strays(lines: np.ndarray, direction: int) -> np.ndarray:
    """Of each image's row or column extremes, the most extreme that no single pixel could have set."""
    return np.sort(lines, axis=1)[:, ::direction][:, min(_HOT_ROWS, lines.shape[1] // 4)]


def _number(value: float) -> str:
    return f"{value:.0f}" if 100 <= abs(value) < 1e7 else f"{value + 0:.3g}"
