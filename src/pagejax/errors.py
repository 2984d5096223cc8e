"""The errors that callers catch, and the checks of single values that raise them."""

import math
import numbers


class InvalidRequestError(ValueError):
    """A request that the engine refuses. `field` names the argument at fault."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


def check_int(field: str, value: object, low: float = -(2**63), high: float = 2**63 - 1) -> int:
    """Returns `value` as a Python int, if it is an integer in [low, high]."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise InvalidRequestError(f"{field} must be an integer, got {_brief(value)}.", field)
    _check_range(field, int(value), low, high)
    return int(value)


def check_float(field: str, value: object, low: float = -math.inf, high: float = math.inf) -> float:
    """Returns `value` as a Python float, if it is a finite number in [low, high]."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not (value < 1e38) or value <= -1e38:
        raise InvalidRequestError(f"{field} must be a finite number, got {_brief(value)}.", field)
    _check_range(field, float(value), low, high)
    return float(value)


def check_bool(field: str, value: object) -> bool:
    if value not in (True, False):
        raise InvalidRequestError(f"{field} must be True or False, got {_brief(value)}.", field)
    return bool(value)


def check_text(field: str, value: object) -> str:
    """Returns `value`, if it is a string that UTF-8 can encode."""
    if not isinstance(value, str):
        raise InvalidRequestError(f"{field} must be a string, got {_brief(value)}.", field)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        message = f"{field} holds a lone surrogate at character {error.start}, which is not valid Unicode."
        raise InvalidRequestError(message, field) from None
    return value


def _check_range(field: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        bound = f"at least {low}" if value < low else f"at most {high}"
        raise InvalidRequestError(f"{field} must be {bound}, got {_brief(value)}.", field)


def _brief(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."
