"""A module inside a JAX transformation, with the changes to its variables carried out again."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from flax import nnx

T = TypeVar("T")


def is_captured(module: nnx.Module) -> bool:
    """Whether `nnx.capture` is watching. It patches classes, so no cached trace may stand in for a call."""
    return hasattr(module, "__captures__")


def may_change_itself(module: nnx.Module) -> bool:
    """Our own layers never do. A user's may sow or draw random numbers, which a plain `jit` would lose."""
    is_ours = (type(part).__module__.startswith("pagejax.") for _, part in nnx.iter_modules(module))
    return is_captured(module) or not all(is_ours)


@contextlib.contextmanager
def mending_captures(module: nnx.Module) -> Iterator[None]:
    """`nnx.capture` marks lists too, which then cannot be merged, and leaves all its marks after an error."""

    def unmark(kind: type) -> None:
        if is_captured(module):
            for _, part in list(nnx.iter_modules(module)):
                if isinstance(part, kind) and is_captured(part):
                    delattr(part, "__captures__")

    unmark(nnx.List)
    try:
        yield
    except BaseException:
        unmark(nnx.Module)
        raise


def run_split(
    graph: nnx.GraphDef[Any], state: Any, function: Callable[[Any], T]
) -> tuple[T, nnx.State[Any, Any]]:
    """The result of `function(module)`, and for `nnx.update` all that it may have changed."""
    module = nnx.merge(graph, state, copy=True)
    return function(module), nnx.state(module, nnx.Not(nnx.Param))
