"""The checks of single values that only the scheduler needs."""

import sys
from array import array
from collections.abc import Iterable

from pagejax.errors import check_float, refuse


def check_number(field: str, value: object, low: float = -sys.float_info.max) -> None:
    """Times and costs stay Python floats, so they may exceed float32's range."""
    check_float(field, value, low, sys.float_info.max)


def check_token_ids(field: str, values: Iterable[int]) -> None:
    expected = "a list of integers from 0 to 2**31 - 1"
    if isinstance(values, str | bytes | bytearray) or not hasattr(values, "__len__"):
        refuse(field, expected, values)
    try:
        lowest = min(array("i", values), default=0)
    except (TypeError, OverflowError):
        refuse(field, expected, values)
    if lowest < 0:
        refuse(field, expected, lowest)
