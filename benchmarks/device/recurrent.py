"""Times the convolution and the delta rule of one layer of Qwen3.5-35B-A3B, on each backend of the device.

Then it times decode steps of four of its layers at two contexts. Only attention's kernels should differ.
"""

import collections
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.device import ceilings, engine_job, recent, steps
from benchmarks.device.context import Context
from benchmarks.device.timing import kernel_seconds, median_seconds
from pagejax.models.context import Site
from pagejax.models.layers.delta_net import DeltaRecurrence
from pagejax.pallas_kernels.gpu import DIALECTS, attention_backend, why_unusable
from pagejax.pallas_kernels.recurrent.batch import RecurrentBatch
from tests.support.real_configs import cut

WORKLOADS = {
    "1 decode": [1],
    "64 decodes": [1] * 64,
    "a prompt of 2,048": [2048],
    "16 prompts of 124 and 64 decodes": [1] * 64 + [124] * 16,
}
_MOST_ERROR = 0.03  # from XLA's own result, of its largest value


def make_arguments(lengths: list[int], key_heads: int, dim: int) -> tuple[Any, ...]:
    """The pools, the batch and the inputs of `DeltaRecurrence`, with two value heads to a key head."""
    rng, slots, tokens = np.random.default_rng(0), np.arange(len(lengths), dtype=np.int32), sum(lengths)

    def normal(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32)

    pools = normal(len(slots), 3, key_heads, 4 * dim), normal(len(slots), 2 * key_heads, dim, dim)
    batch = RecurrentBatch(np.cumsum([0, *lengths], dtype=np.int32), np.int32(len(slots)), slots, slots)
    filters = [normal(size * key_heads * dim, 1, 4).astype(jnp.bfloat16) for size in (1, 1, 2)]
    log_decay, beta = rng.uniform(size=(2, tokens, 2 * key_heads)).astype(np.float32)
    return (
        pools,
        batch,
        *filters,
        -0.1 * log_decay,
        beta,
        normal(tokens, 4 * key_heads * dim).astype(jnp.bfloat16),
    )


def least_bytes(arguments: tuple[Any, ...]) -> int:
    """Each state is read and written, each input read, and an output of half their width written."""
    pools, _, *inputs = arguments
    return int(2 * sum(x.nbytes for x in pools) + sum(x.nbytes for x in inputs) + inputs[-1].nbytes // 2)


def run(context: Context) -> dict[str, Any]:
    engine_job.take_whole_device()
    result: dict[str, Any] = {**context.describe_device(), "timings": []}
    bandwidth, platform = ceilings.measured(context)["bytes_per_second"], jax.default_backend()
    own = {"gpu": [name for name in DIALECTS[::-1] if not why_unusable(name)], "tpu": ["tpu"]}.get(
        platform, []
    )
    for name, lengths in ({"toy": [1, 5]} if context.toy else WORKLOADS).items():
        arguments = make_arguments(lengths, *((1, 16) if context.toy else (16, 128)))
        floor, wanted = least_bytes(arguments) / bandwidth, None
        for backend in ["xla", *own]:
            out, seconds, kernels = measure(backend, Site(platform, max(lengths) == 1), arguments)
            wanted = out if wanted is None else wanted
            error = float(np.abs(out - wanted).max() / np.abs(wanted).max())
            print(f"{name}, {backend}: {seconds * 1e6:.0f} us, floor {floor * 1e6:.0f}, error {error:.4f}")
            for kernel, own_seconds in collections.Counter(kernels).most_common(3):
                print(f"  {kernel}: {own_seconds * 1e6:.0f} us")
            row = {"workload": name, "backend": backend, "seconds": seconds, "floor_seconds": floor}
            result["timings"].append(row | {"kernels": kernels})
            if not error < _MOST_ERROR:
                result["error"] = f"{backend} differs from XLA by {error:.3f} in {name}"
    return result if context.toy else result | {"growth": growth_with_the_context()}


def growth_with_the_context(batch: int = 16, lengths: tuple[int, ...] = (128, 8192)) -> list[dict[str, Any]]:
    options = {"max_num_seqs": batch, "max_model_len": max(lengths) + 512}
    with (
        engine_job.model_folder(cut(recent.QWEN3_5, range(4)), toy=False) as folder,
        engine_job.start(folder, False, **options) as llm,
    ):
        timed = [steps.time_decode(llm, batch, length) for length in lengths]
    for step in timed:
        shares = (
            f"{kind} {sum(t for name, t in step['kernel_seconds'].items() if prefix in name) * 1e6:.0f} us"
            for kind, prefix in {"attention": "paged_", "delta rule": "delta_"}.items()
        )
        print(f"context {step['context']}: busy {step['busy_seconds'] * 1e6:.0f} us,", ", ".join(shares))
    return timed


def measure(
    backend: str, site: Site, arguments: tuple[Any, ...]
) -> tuple[np.ndarray, float, dict[str, float]]:
    """The first output, the device's time and that of each kernel. The host could not launch that quickly."""
    pools, *rest = jax.device_put(arguments)
    with attention_backend(backend):
        step = jax.jit(
            lambda pools, batch, *x: DeltaRecurrence("silu")(pools, batch, site, *x), donate_argnums=0
        )
        compiled = step.lower(pools, *rest).compile()

    def call() -> jax.Array:
        nonlocal pools
        out, pools = compiled(pools, *rest)
        return jnp.asarray(out)

    first, seconds = np.asarray(call(), np.float32), median_seconds(call)
    kernels = kernel_seconds(call)
    return first, sum(kernels.values()) or seconds, kernels
