"""Chips that the compilers build for without being on one. `run.sh` sets up the environment for each."""

import dataclasses
import functools
import os

import jax
import pytest
from jax.experimental import topologies

from pagejax.pallas_kernels.gpu import why_unusable
from tests.compile_check.cards import CARDS

GIB = 2**30


@dataclasses.dataclass(frozen=True)
class Target:
    name: str
    platform: str
    backend: str
    memory_bytes: int  # what JAX may use of each device

    def __str__(self):
        return f"{self.name}-{self.backend}" if self.platform == "cuda" else self.name

    def devices(self, count=1):
        return _devices(self, 4 if count <= 4 else 8)[:count]

    def tracing(self):
        """Tells Pallas which chip it lowers for, as running on one would."""
        if self.platform == "tpu":
            return jax.sharding.use_abstract_mesh(jax.sharding.Mesh(self.devices(), "x").abstract_mesh)
        return CARDS[self.name].tracing()


V5E = Target("v5e", "tpu", "tpu", int(15.75 * GIB))
V6E = Target("v6e", "tpu", "tpu", int(31.24 * GIB))
H100 = Target("h100", "cuda", "triton", int(0.75 * 85e9))  # JAX takes three quarters of a GPU by default

# Each platform's compiler has an environment of its own. Each card has a process of its own too, since Mosaic
# assembles every kernel for the first card that its process has compiled for.
PLATFORM, CARD = os.environ["COMPILE_CHECK_PLATFORM"], os.environ.get("COMPILE_CHECK_CARD")
TARGETS = [V5E, V6E] if PLATFORM == "tpu" else [H100] * (CARD == "h100")
MOSAIC = dataclasses.replace(H100, name=CARD, backend="mosaic")

_no_mosaic = why_unusable("mosaic") if PLATFORM == "cuda" else "compiles for a GPU"
with_mosaic = pytest.mark.skipif(bool(_no_mosaic), reason=_no_mosaic or "")


@functools.cache
def _devices(target, slice_size):
    if target.platform == "cuda":
        config = CARDS[target.name].description()
        return topologies.get_topology_desc(
            target.name, "cuda", target_config=config, topology=f"1x1x{slice_size}"
        ).devices
    assert os.environ.get("TPU_SKIP_MDS_QUERY"), (
        "libtpu would ask a metadata server for its topology: use run.sh"
    )
    return topologies.get_topology_desc(f"{target.name}:2x{slice_size // 2}", "tpu").devices
