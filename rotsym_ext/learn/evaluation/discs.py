"""Describe and compare images by their central discs, whatever their angle, handedness, scale and brightness.

A disc is all that a turn keeps of an image. Its fine detail is brought to one contrast everywhere, so that a faint
background counts beside a bright object, and sampled on rings, along which a turn is a shift.
"""

import numpy as np
from scipy import fft, sparse
from sklearn.utils import gen_batches

from ...data.picture import LUMA
from ...data.resize import fit_square

_MAX_SIDE, _MAX_PATCH = 48, 28  # pixels of a thumbnail, and of the patch that one disc is resampled to
_SCALES = 0.5 ** np.linspace(0, 0.5, 7)  # expanding the canvas for a turn shrinks the picture by up to √2
_RIM = 0.82  # of the patch's half side, so that the blur does not reach the corners' fill
_FINE, _COARSE = 0.9, 2.0  # σ in patch pixels: detail lies between them, and contrast is measured at the second
_FLOOR = 0.003  # of a disc's strongest local energy; fainter detail is not raised to full contrast
_BLANK = 1e-11  # local energy that float32 rounding can leave in a thumbnail
_MAX_FLAT_SHARE, _MIN_INNER_SIDE = 0.45, 24  # for the middle of an image to be enough to know it by
_RINGS, _ANGLES, _HARMONICS = 12, 64, 8
_TURNS = 8 * _ANGLES  # at which a pair is correlated
_SAMPLING, _SAMPLING_REACH = 0.5, 4  # σ of the filter that samples the rings, and where it is cut, in σ
_RIDGE = 1e-3  # keeps the least-squares fit of a pair solvable where a disc is round or blank
_BATCH, _BATCH_VALUES = 64, 2**18  # keep a batch in the cache

_RING_STEP, _ANGLE_STEP = _RIM / _RINGS, 2 * np.pi / _ANGLES
_RADII = (np.arange(_RINGS, dtype=np.float32)[:, None] + 0.5) * _RING_STEP
_DIRECTIONS = np.exp(1j * _ANGLE_STEP * np.arange(_ANGLES)).astype(np.complex64)
_ROOT_AREAS = np.sqrt(_RADII / _RADII.sum() / _ANGLES)


class Discs:
    """The discs of `images[rows]`. `descriptors` is (rows, scales, features): unit vectors, or 0 for a blank disc."""

    def __init__(self, images: np.ndarray, rows: np.ndarray) -> None:
        side = min(max(images.shape[2:]), _MAX_SIDE)
        self._thumbnails = np.empty((len(rows), side, side), dtype=np.float32)
        flat_shares, middle = np.empty(len(rows)), slice(side // 5, side - side // 5)
        for at in gen_batches(len(rows), max(_BATCH_VALUES // images[0].size, 1)):
            self._thumbnails[at] = _thumbnails(images[rows[at]], side)
            flat_shares[at] = (np.abs(np.diff(self._thumbnails[at, middle, middle])) < 1e-6).mean(axis=(1, 2))
        # A smaller disc stays clear of the fill even if both images were expanded, or are padded rectangles.
        inner = side >= _MIN_INNER_SIDE and np.median(flat_shares) < _MAX_FLAT_SHARE
        patch = min(side, _MAX_PATCH)
        offsets = np.arange(patch) - (patch - 1) / 2
        steps = side / patch * _SCALES * (_SCALES[-1] if inner else 1)
        self._crops = np.array([_gaussian((side - 1) / 2 + offsets * step, side, _FINE * step) for step in steps])
        self._blur = _gaussian(np.arange(patch), patch, _COARSE)
        self._mask = np.clip((_RIM * patch / 2 - np.hypot(offsets, offsets[:, None])) / 2 + 0.5, 0, 1, dtype=np.float32)
        self._coverage = np.maximum(self._blur @ self._mask @ self._blur.T, 1e-6)
        self._sampler = _ring_sampler(patch)
        self.descriptors = np.concatenate([self._describe(at) for at in gen_batches(len(rows), _BATCH)])

    def residuals(self, firsts: np.ndarray, seconds: np.ndarray) -> np.ndarray:
        """For each pair, the share of their detail that differs at the best alignment: 0 for equal discs, at most 1.

        The largest disc of one is compared with the most similar disc of the other.
        """
        found = np.empty(len(firsts), dtype=np.float32)
        for start in range(0, len(firsts), _BATCH):
            pairs = np.stack([firsts[start : start + _BATCH], seconds[start : start + _BATCH]], axis=1)
            cosines = np.einsum("npf,npsf->nps", self.descriptors[pairs, 0], self.descriptors[pairs[:, ::-1]])
            larger, scales = np.divmod(cosines.reshape(len(pairs), -1).argmax(axis=1), len(_SCALES))
            rings = self._rings(self._details(np.choose(larger, pairs.T), 0))
            turned = _turn_to_match(self._rings(self._details(np.choose(1 - larger, pairs.T), scales)), rings)
            found[start : start + _BATCH] = _unexplained(rings, turned)
        return found

    def _details(self, rows: slice | np.ndarray, scales: int | np.ndarray) -> np.ndarray:
        """(n, patch, patch): band-passed, and divided by the local contrast."""
        crops = self._crops[scales]
        patches = crops @ self._thumbnails[rows] @ np.ascontiguousarray(crops.swapaxes(-1, -2))
        patches -= self._local_mean(patches)
        energy = self._local_mean(np.square(patches))
        strongest = (energy * self._mask).max(axis=(1, 2), keepdims=True)
        return patches / np.sqrt(energy + np.where(strongest > _BLANK, _FLOOR * strongest, np.inf))

    def _local_mean(self, patches: np.ndarray) -> np.ndarray:
        """Of the pixels within the disc alone, so that it turns with the image."""
        across = (patches * self._mask).reshape(-1, len(self._blur)) @ self._blur.T
        return self._blur @ across.reshape(patches.shape) / self._coverage

    def _rings(self, details: np.ndarray) -> np.ndarray:
        """(n, rings, angles)"""
        samples = self._sampler @ details.reshape(len(details), -1).T
        return np.ascontiguousarray(samples.T).reshape(-1, _RINGS, _ANGLES)

    def _describe(self, rows: slice) -> np.ndarray:
        """The amplitudes of each band's harmonics, and their cosines with the next band's: a mirror keeps both."""
        rings = np.stack([self._rings(self._details(rows, scale)) for scale in range(len(_SCALES))], axis=1)
        rings *= _ROOT_AREAS
        spectra = fft.rfft(rings[:, :, 0::2] + rings[:, :, 1::2])[..., :_HARMONICS]
        amplitudes = np.abs(spectra)
        products = (spectra[:, :, 1:] * spectra[:, :, :-1].conj()).real
        cosines = products / (amplitudes[:, :, 1:] + amplitudes[:, :, :-1] + 1e-9)
        features = np.concatenate([amplitudes, cosines], axis=2).reshape(len(rings), len(_SCALES), -1)
        return features / (np.linalg.norm(features, axis=2, keepdims=True) + 1e-9)


def _thumbnails(images: np.ndarray, side: int) -> np.ndarray:
    """Grey squares within ±1. The offset and the scale go before the conversion to float32."""
    _, channels, height, width = images.shape
    grey = np.einsum("c,nchw->nhw", LUMA if channels == 3 else np.ones(channels), images)
    grey -= grey[:, height // 2, width // 2, None, None].copy()
    grey /= np.maximum(np.maximum(grey.max(axis=(1, 2)), -grey.min(axis=(1, 2))), 1e-300)[:, None, None]
    return fit_square(grey, side)


def _gaussian(centres: np.ndarray, length: int, sigma: float, reach: float = 5) -> np.ndarray:
    """(centres, length): a filter whose rows sum to 1. Its tails are cut before they can give subnormal numbers."""
    squares = np.square((np.arange(length) - centres[:, None]) / sigma)
    taps = np.exp(-squares / 2) * (squares < reach**2)
    return (taps / taps.sum(axis=1, keepdims=True)).astype(np.float32)


def _ring_sampler(patch: int) -> sparse.csr_array:
    """(rings × angles, patch²). The error of bilinear interpolation would depend on the angle."""
    points = (_RADII * _DIRECTIONS).ravel() * (patch / 2)
    down, across = (
        _gaussian((patch - 1) / 2 + along, patch, _SAMPLING, _SAMPLING_REACH) for along in (points.imag, points.real)
    )
    return sparse.csr_array((down[:, :, None] * across[:, None]).reshape(len(points), -1))


def _turn_to_match(rings: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """`rings` at the turn, mirrored or not, that correlates best with `targets`."""
    spectra = fft.rfft(rings)
    hands = np.stack([spectra, spectra.conj()], axis=1)
    correlations = fft.irfft((fft.rfft(targets * _RADII).conj()[:, None] * hands).sum(axis=2), _TURNS)
    hand, turn = np.divmod(correlations.reshape(len(rings), -1).argmax(axis=1), _TURNS)
    phases = np.exp(2j * np.pi / _TURNS * turn[:, None, None] * np.arange(spectra.shape[-1])).astype(np.complex64)
    return fft.irfft(hands[np.arange(len(rings)), hand] * phases)


def _unexplained(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The share of the energy in their difference, less what a slight shift, zoom, blur or gain accounts for."""
    mean = (first + second) / 2
    ahead, behind = np.roll(mean, -1, axis=2), np.roll(mean, 1, axis=2)
    outward, around = np.gradient(mean, _RING_STEP, axis=1), (ahead - behind) / (2 * _ANGLE_STEP * _RADII)
    cos, sin, zoom = _DIRECTIONS.real, _DIRECTIONS.imag, outward * _RADII
    laplacian = (
        np.gradient(zoom, _RING_STEP, axis=1) / _RADII + (ahead + behind - 2 * mean) / (_ANGLE_STEP * _RADII) ** 2
    )
    changes = [outward * cos - around * sin, outward * sin + around * cos, zoom, laplacian * _RING_STEP, mean]
    design = (np.stack(changes, axis=1) * _ROOT_AREAS).reshape(len(mean), len(changes), -1)
    difference = ((first - second) * _ROOT_AREAS).reshape(len(mean), -1, 1)
    pull = design @ difference
    amounts = np.linalg.solve(design @ design.swapaxes(1, 2) + _RIDGE * np.eye(len(changes)), pull)
    left = np.square(difference - design.swapaxes(1, 2) @ amounts.astype(np.float32)).sum(axis=(1, 2))
    return left / (np.square(np.stack([first, second]) * _ROOT_AREAS).sum(axis=(0, 2, 3)) + 1e-9)
