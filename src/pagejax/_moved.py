"""Keeps a release's import paths alive: those that its docs name, and those that a pickle records."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_MOVED = {
    "models.checkpoint": "models.saving",
    "pallas_kernels.backends": "pallas_kernels.attention.backends",
    "pallas_kernels.batch": "pallas_kernels.attention.batch",
    "pallas_kernels.cache": "pallas_kernels.attention.cache",
    "pallas_kernels.options": "pallas_kernels.attention.options",
    "pallas_kernels.reference": "pallas_kernels.attention.reference",
    "pallas_kernels.xla_backend": "pallas_kernels.attention.xla.backend",
    "runtime.errors": "errors",
    "runtime.options": "runtime.values.options",
    "runtime.outputs": "runtime.values.outputs",
    "runtime.sampling_params": "runtime.values.sampling_params",
    "runtime.tokenizer": "runtime.text.tokenizer",
    "scheduler.simulator": "scheduler.simulation.simulator",
    "scheduler.workload": "scheduler.simulation.workload",
}
MOVED = {f"pagejax.{old}": f"pagejax.{new}" for old, new in _MOVED.items()}


class MovedModules:
    """An old path gives the very module that is now elsewhere, so no folder needs a stub.

    It is a finder and a loader without their bases, since `importlib.abc` is slow to import.
    """

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])
