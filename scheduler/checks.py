"""Checks of single values. Each raises a ValueError that names the field."""

import numbers
import reprlib
import sys
from array import array
from collections.abc import Iterable
from typing import NoReturn


def refuse(field: str, expected: str, value: object) -> NoReturn:
    raise ValueError(f"{field} must be {expected}, got {reprlib.repr(value)}")


def check_int(field: str, value: object, minimum: int | None = None) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        refuse(field, "an integer", value)
    if int(value).bit_length() > 63:
        raise ValueError(f"{field} must fit in 64 bits")
    if minimum is not None and int(value) < minimum:
        refuse(field, f"at least {minimum}", value)


def check_number(field: str, value: float, minimum: float | None = None) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not abs(value) <= sys.float_info.max:
        refuse(field, "a finite number", value)
    if minimum is not None and value < minimum:
        refuse(field, f"at least {minimum}", value)


def check_bool(field: str, value: object) -> None:
    if value not in (True, False):
        refuse(field, "True or False", value)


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
