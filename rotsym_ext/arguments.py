"""Checks of arguments that many packages share."""

import numbers


def whole_number(name: str, value: object, least: int, most: int = 2**31 - 1) -> int:
    """`value` as an int, if it is a whole number from `least` to `most`."""
    if type(value) is not int:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise TypeError(f"{name} must be a whole number, got {value!r}")
        value = int(value)
    if not least <= value <= most:
        limit = f"at least {least}" if value < least else f"at most {most}"
        raise ValueError(f"{name} must be {limit}, got {value}")
    return value
