"""The step loop, and the engine that joins it to the text."""

from typing import Any


def __getattr__(name: str) -> Any:
    """`Engine` was released under this path. It loads late, so that `trace` imports without JAX."""
    if name != "Engine":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from pagejax.runtime.engine.engine import Engine

    return Engine
