"""The NVIDIA card that is being compiled for, and which of Pallas's two dialects serves it."""

import dataclasses
import functools
import json
import re
from pathlib import Path
from typing import Any

import jax

PROVEN_PATH = Path(__file__).parent / "mosaic" / "proven.json"
"""The kinds of card on which the Mosaic kernels have passed their tests and beaten the Triton ones."""

DIALECTS = ("mosaic", "triton")

attention_backend: Any = jax.make_user_context("auto")
"""Under `with attention_backend(name):`, a model's other kernels are traced in that backend's dialect."""

# KiB of shared memory that one program can have. Every other card since Ampere gives 99.
_SHARED_KIB: dict[tuple[int, ...], int] = {(8, 0): 163, (8, 7): 163, (9, 0): 227, (10, 0): 227, (10, 3): 227}
# The Triton lowering of jax 0.11.0 and 0.11.1 fails on any card whose name it does not know.
_KNOWN_TO_TRITON = re.compile(
    r"(cpu|TPU|Tesla T4|NVIDIA (A10|A30|A100|L4|L40|GeForce RTX 4090|H100|G?H200|G?B[23]00|GB10|Thor"
    r"|RTX PRO (4500|5000|6000)))\b"
)


@dataclasses.dataclass(frozen=True)
class Card:
    kind: str
    capability: tuple[int, ...]  # empty for another maker's card
    cores: int

    @property
    def shared_bytes(self) -> int:
        return _SHARED_KIB.get(self.capability, 99) << 10


def current_card() -> Card:
    """It need not be present. A device that names no capability, a CPU among them, counts as a Hopper."""
    device: Any = jax.sharding.get_abstract_mesh().abstract_device
    if device is None or device.device_kind == jax.devices()[0].device_kind:
        device = jax.devices()[0]
    capability = tuple(int(x) for x in getattr(device, "compute_capability", "9.0").split(".") if x.isdigit())
    cores = getattr(device, "core_count", None) or getattr(device, "num_cores", None) or 4
    return Card(str(device.device_kind), capability, cores)


def preferred_dialect() -> str:
    """What "auto" means on a GPU. Only a real card proves a Mosaic kernel, so elsewhere Triton goes first."""
    if why_unusable("mosaic"):
        return "triton"
    return "mosaic" if why_unusable("triton") or current_card().kind in _proven() else "triton"


def current_dialect() -> str:
    """That of `attention_backend`, or else the one that "auto" means."""
    dialect: str = attention_backend.value
    if dialect not in DIALECTS:
        return preferred_dialect()
    if reason := why_unusable(dialect):
        raise ValueError(reason)
    return dialect


def why_unusable(dialect: str) -> str | None:
    """Why this JAX cannot run "mosaic" or "triton" on this card, and the cure."""
    version, card = jax.__version_info__[:3], current_card()
    if dialect == "mosaic":
        if version < (0, 11, 2):
            return (
                f"The mosaic backend needs jax 0.11.2 or later, and this is {jax.__version__}. "
                "Upgrade jax, which takes Python 3.12, or use the triton backend."
            )
        if card.capability < (8, 0):
            return (
                f"The mosaic backend needs Ampere or later, and this is a {card.kind}. Use the xla backend."
            )
    elif version >= (0, 12, 2):
        return (
            f"jax {jax.__version__} has no Triton dialect. "
            "Use the mosaic backend, or install 'jax<0.12.2' for the triton backend."
        )
    elif (0, 11, 0) <= version < (0, 11, 2) and card.capability and not _KNOWN_TO_TRITON.match(card.kind):
        return (
            f"jax {jax.__version__} cannot compile Triton kernels for the {card.kind}. "
            "Install 'jax>=0.11.2', or use the xla backend."
        )
    return None


@functools.cache
def _proven() -> dict[str, Any]:
    return dict(json.loads(PROVEN_PATH.read_text()))
