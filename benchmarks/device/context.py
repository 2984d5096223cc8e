"""What a part of the device report is given, and how it states its results."""

import dataclasses
from typing import Any

import jax


@dataclasses.dataclass(frozen=True, kw_only=True)
class Context:
    toy: bool
    update_table: bool
    earlier: dict[str, dict[str, Any]]  # the results of the parts that ran before

    def describe_device(self) -> dict[str, str]:
        """Starts JAX, which then holds the device until the process ends."""
        if jax.default_backend() == "cpu" and not self.toy:
            raise SystemExit("JAX sees no accelerator. Install pagejax[cuda] or pagejax[tpu], or pass --toy.")
        return {"device": jax.devices()[0].device_kind, "jax": jax.__version__}


def check_target(name: str, ratio: float, target: float) -> dict[str, Any]:
    """Prints a ratio beside its target, and returns both for the report."""
    is_met = bool(ratio >= target)
    print(f"{name}: {ratio:.3f} (target {target}: {'met' if is_met else 'MISSED'})")
    return {"name": name, "ratio": ratio, "target": target, "met": is_met}
