"""The checks of single values that only the scheduler needs."""

import sys
from array import array
from collections.abc import Iterable, Mapping

from pagejax.errors import check_float, refuse


def check_number(field: str, value: object, low: float = -sys.float_info.max) -> None:
    """Times and costs stay Python floats, so they may exceed float32's range."""
    check_float(field, value, low, sys.float_info.max)


def check_tenant_weights(weights: object) -> None:
    """Its messages show no name, which a user may have taken from an API key."""
    if not isinstance(weights, Mapping) or not all(isinstance(name, str) for name in weights):
        raise ValueError('tenant_weights must map names to numbers, as in {"a": 3, "b": 1}.')
    for weight in weights.values():
        if isinstance(weight, bool) or not isinstance(weight, int | float) or not 1e-3 <= weight <= 1e6:
            raise ValueError("Each weight in tenant_weights must be a number from 0.001 to 1,000,000.")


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
