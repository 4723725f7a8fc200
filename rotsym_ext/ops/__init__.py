"""The ops: argument checks, registration with torch, derivatives, and the plain-PyTorch reference."""

from .functional import rotate, rotate_conv_max, score_maps
from .info import build_info
from .location import Location, locate
from .reference import Maxima
from .unrotation.functional import unrotate

__all__ = ["Location", "Maxima", "build_info", "locate", "rotate", "rotate_conv_max", "score_maps", "unrotate"]
