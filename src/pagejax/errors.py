"""The errors that callers catch, and the checks of single values that raise them."""

import numbers
import reprlib
import sys
from typing import Any, NoReturn

_SHORTEN = "Shorten the prompt, or raise max_model_len and, if it is the limit, num_pages."


class InvalidRequestError(ValueError):
    """A request that the engine refuses. `field` names the argument at fault."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class ContextLengthError(InvalidRequestError):
    """A request that does not fit the context."""

    @classmethod
    def over(cls, limit: int, cause: str, field: str = "prompt", fix: str = _SHORTEN) -> "ContextLengthError":
        """`cause` reads like "the prompt has 9000 tokens". Clients know this error by its first words."""
        start = f"This model's maximum context length is {limit} tokens"
        return cls(f"{start}: {cause}, but max_model_len is {limit}, output included. {fix}", field)


class UnavailableError(RuntimeError):
    """The engine cannot do that at present, and nothing has changed."""


def refuse(field: str, expected: str, value: object) -> NoReturn:
    raise InvalidRequestError(f"{field} must be {expected}, got {_brief(value)}.", field)


def check_int(field: str, value: object, low: float = -(2**63), high: float = 2**63 - 1) -> int:
    """Returns `value` as a Python int, if it is an integer in [low, high]."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        refuse(field, "an integer", value)
    _check_range(field, int(value), low, high)
    return int(value)


def check_float(field: str, value: object, low: float = -1e38, high: float = 1e38) -> float:
    """Returns `value` as a Python float, if it is in [low, high], by default what float32 holds."""
    largest: Any = sys.float_info.max  # an integer beyond it has no float
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not abs(value) <= largest:
        refuse(field, "a finite number", value)
    _check_range(field, float(value), low, high)
    return float(value)


def check_bool(field: str, value: object) -> bool:
    if value not in (True, False):
        refuse(field, "True or False", value)
    return bool(value)


def check_text(field: str, value: object) -> str:
    """Returns `value`, if it is a string that UTF-8 can encode."""
    if not isinstance(value, str):
        refuse(field, "a string", value)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        message = f"{field} holds a lone surrogate at character {error.start}, which is not valid Unicode."
        raise InvalidRequestError(message, field) from None
    return value


def _check_range(field: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        refuse(field, f"at least {low}" if value < low else f"at most {high}", value)


def _brief(value: object) -> str:
    if isinstance(value, int) and value.bit_length() > 128:  # Python refuses to print the longest
        return f"an integer of {value.bit_length()} bits"
    return reprlib.repr(value)
