"""NVIDIA cards to trace for, on a machine that has none."""

import dataclasses

import jax


@dataclasses.dataclass(frozen=True)
class Card(jax.sharding.AbstractDevice):
    """Mosaic asks a device for its capability, and takes one that has none for a Hopper."""

    compute_capability: str
    shared_kib: int

    def description(self):
        """XLA's GpuTargetConfigProto. What does not decide whether a program compiles is the H100's."""
        major, minor = self.compute_capability.split(".")
        extension = "ACCELERATED_FEATURES" if int(major) >= 9 else "NONE"  # the "a" of sm_90a
        # XLA puts cuBLAS and custom calls in a command buffer only if it knows that CUDA is new enough.
        cuda = 'driver_version: "13.0.0"  runtime_version: "13.0.0"' * (jax.__version_info__ >= (0, 11, 2))
        return f"""
            platform_name: "CUDA"
            device_description_str: "{self.device_kind}"
            runtime_version {{ major: 13 }}
            dnn_version_info {{ major: 9 minor: 12 }}
            gpu_device_info {{
              cuda_compute_capability {{ major: {major} minor: {minor} feature_extension: {extension} }}
              core_count: {self.num_cores}  fpus_per_core: 128  clock_rate_ghz: 1.98  {cuda}
              threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
              block_dim_limit_x: {2**31 - 1}  block_dim_limit_y: {2**16 - 1}  block_dim_limit_z: {2**16 - 1}
              registers_per_block_limit: {2**16}  registers_per_core_limit: {2**16}
              shared_memory_per_block: {48 << 10}  shared_memory_per_block_optin: {self.shared_kib << 10}
              shared_memory_per_core: {(self.shared_kib + 1) << 10}  l2_cache_size: {50 << 20}
              device_memory_size: {85 * 10**9}  memory_bandwidth: {3_352_320 * 10**6}
            }}
        """

    def as_triton_knows_it(self):
        """Without the card at hand, Triton lowers only for the names on JAX's list."""
        names = {"8.9": "NVIDIA L40", "12.0": "NVIDIA RTX PRO 6000"}
        return dataclasses.replace(self, device_kind=names.get(self.compute_capability, self.device_kind))

    def tracing(self):
        return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=self))


CARDS = {
    "h100": Card("NVIDIA H100 80GB HBM3", 132, "gpu", "9.0", 227),
    "a100": Card("NVIDIA A100-SXM4-80GB", 108, "gpu", "8.0", 163),
    "l40s": Card("NVIDIA L40S", 142, "gpu", "8.9", 99),
    "b200": Card("NVIDIA B200", 148, "gpu", "10.0", 227),
    "rtx5090": Card("NVIDIA GeForce RTX 5090", 170, "gpu", "12.0", 99),
}
