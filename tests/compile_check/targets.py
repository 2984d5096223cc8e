"""Chips that the compilers build for without being on one. `run.sh` sets up the environment for each."""

import dataclasses
import functools
import os

import jax
from jax.experimental import topologies

GIB = 2**30

_H100_NAME = "NVIDIA H100 80GB HBM3"
_H100_SMS = 132
# XLA's GpuTargetConfigProto for the SXM card.
_H100 = f"""
    platform_name: "CUDA"
    device_description_str: "{_H100_NAME}"
    runtime_version {{ major: 13 }}
    dnn_version_info {{ major: 9 minor: 12 }}
    gpu_device_info {{
      cuda_compute_capability {{ major: 9 }}
      core_count: {_H100_SMS}  fpus_per_core: 128  clock_rate_ghz: 1.98
      threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
      block_dim_limit_x: {2**31 - 1}  block_dim_limit_y: {2**16 - 1}  block_dim_limit_z: {2**16 - 1}
      registers_per_block_limit: {2**16}  registers_per_core_limit: {2**16}
      shared_memory_per_block: {48 << 10}  shared_memory_per_block_optin: {227 << 10}
      shared_memory_per_core: {228 << 10}  l2_cache_size: {50 << 20}
      device_memory_size: {85 * 10**9}  memory_bandwidth: {3_352_320 * 10**6}
    }}
"""


@dataclasses.dataclass(frozen=True)
class Target:
    name: str
    platform: str
    backend: str
    memory_bytes: int  # what JAX may use of each device

    def __str__(self):
        return self.name

    def devices(self, count=1):
        return _devices(self, 4 if count <= 4 else 8)[:count]

    def tracing(self):
        """Tells Pallas which chip it lowers for, as running on one would."""
        if self.platform == "tpu":
            return jax.sharding.use_abstract_mesh(jax.sharding.Mesh(self.devices(), "x").abstract_mesh)
        card = jax.sharding.AbstractDevice(
            _H100_NAME, None if jax.__version_info__ < (0, 11) else _H100_SMS, "gpu"
        )
        return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=card))


V5E = Target("v5e", "tpu", "tpu", int(15.75 * GIB))
V6E = Target("v6e", "tpu", "tpu", int(31.24 * GIB))
H100 = Target("h100", "cuda", "triton", int(0.75 * 85e9))  # JAX takes three quarters of a GPU by default

# Each platform's compiler has an environment of its own.
TARGETS = {"tpu": [V5E, V6E], "cuda": [H100]}[os.environ["COMPILE_CHECK_PLATFORM"]]


@functools.cache
def _devices(target, slice_size):
    if target.platform == "cuda":
        return topologies.get_topology_desc("h100", "cuda", target_config=_H100, topology="1x1x1").devices
    assert os.environ.get("TPU_SKIP_MDS_QUERY"), (
        "libtpu would ask a metadata server for its topology: use run.sh"
    )
    return topologies.get_topology_desc(f"{target.name}:2x{slice_size // 2}", "tpu").devices
