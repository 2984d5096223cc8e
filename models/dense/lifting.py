"""A module inside a JAX transformation, with the changes to its variables carried out again."""

from collections.abc import Callable
from typing import Any, TypeVar

from flax import nnx

T = TypeVar("T")


def is_captured(module: nnx.Module) -> bool:
    """Whether `nnx.capture` is watching. It patches classes, so no cached trace may stand in for a call."""
    return hasattr(module, "__captures__")


def run_split(
    graph: nnx.GraphDef[Any], state: Any, function: Callable[[Any], T]
) -> tuple[T, nnx.State[Any, Any]]:
    """The result of `function(module)`, and for `nnx.update` all that it may have changed."""
    module = nnx.merge(graph, state, copy=True)
    return function(module), nnx.state(module, nnx.Not(nnx.Param))
