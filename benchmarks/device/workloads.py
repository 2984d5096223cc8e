"""The attention batches that the report times, and the chain of layers that runs them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pagejax.pallas_kernels import KVCache, PagedBatch, new_kv_cache
from pagejax.pallas_kernels.attention.backends import why_unavailable

PAGE_SIZE = 16
DTYPE = jnp.dtype(jnp.bfloat16)

Attend = Callable[[jax.Array, jax.Array, Any, KVCache, PagedBatch], tuple[jax.Array, KVCache]]
Lengths = list[tuple[int, int]]  # the new tokens and all tokens of each sequence


@dataclasses.dataclass(frozen=True, kw_only=True)
class Setup:
    """Llama-3-8B's attention, with the wide page table and the large pool that a server has."""

    q_heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    value_dim: int | None = None  # of a latent cache
    num_layers: int = 32
    num_caches: int = 4  # the layers take turns, so that none finds its keys in the L2 cache
    num_pages: int = 16384
    max_pages: int = 8192
    backend: str
    cases: dict[str, Lengths]


def make_setup(toy: bool) -> Setup:
    if toy:
        cases = {
            "decode_64x4096": [(1, 40)] * 2,
            "decode_1x32768": [(1, 200), (0, 0)],
            "decode_ragged": [(1, 5), (1, 90)],
            "prefill_4096": [(32, 32)],
        }
        sizes = {"num_layers": 1, "num_caches": 1, "num_pages": 16, "max_pages": 16}
        return Setup(q_heads=2, kv_heads=1, head_dim=16, backend=measured_backend(), cases=cases, **sizes)
    ragged = np.random.default_rng(0).lognormal(7, 1.2, 64).clip(16, 32768)
    cases = {
        "decode_64x4096": [(1, 4096)] * 64,
        "decode_1x32768": [(1, 32768)],
        "decode_ragged": [(1, int(length)) for length in ragged],
        "decode_64x512": [(1, 512)] * 64,
        "decode_1x1024": [(1, 1024)],
        "drafts_64x4096": [(4, 4096)] * 64,
        "prefill_4096": [(4096, 4096)],
        "chunk_512_of_8192": [(512, 8192)],
        "chunk_64_of_32768": [(64, 32768)],
        "mixed": [(1, 1024)] * 128 + [(1920, 1920)],
    }
    # A TPU keeps the page table in its small scalar memory.
    max_pages = 2048 if jax.default_backend() == "tpu" else Setup.max_pages
    return Setup(backend=measured_backend(), cases=cases, max_pages=max_pages)


def measured_backend() -> str:
    """On a GPU it is triton while JAX has it: mosaic has parts of its own. A CPU interprets the GPU's."""
    return "tpu" if jax.default_backend() == "tpu" else "mosaic" if why_unavailable("triton") else "triton"


def why_not_measured(backend: str) -> str | None:
    is_foreign = (backend == "tpu") != (jax.default_backend() == "tpu")
    return f"The {backend} backend is for another device." if is_foreign else why_unavailable(backend)


def is_interpreted() -> bool:
    return jax.default_backend() == "cpu"


def is_decode(lengths: Lengths) -> bool:
    return all(new <= 1 for new, _ in lengths)


@functools.partial(jax.jit, static_argnames="shape")
def random_normal(seed: int, shape: tuple[int, ...]) -> jax.Array:
    return jax.random.normal(jax.random.key(seed), shape, jnp.float32).astype(DTYPE)


def make_caches(setup: Setup, dtype: np.dtype = DTYPE) -> list[KVCache]:
    shape = (setup.num_pages, PAGE_SIZE, setup.kv_heads, setup.head_dim)

    @jax.jit
    def make(k: jax.Array, v: jax.Array) -> KVCache:
        cache = new_kv_cache(*shape, dtype, setup.backend, value_dim=setup.value_dim)
        return cache.write_pages(jnp.arange(len(k)), k, None if setup.value_dim else v)

    return [
        make(random_normal(2 * i, shape), random_normal(2 * i + 1, shape)) for i in range(setup.num_caches)
    ]


class Workload:
    """One batch on shuffled pages, attended once per layer in a single program, as a model's step does."""

    def __init__(self, setup: Setup, lengths: Lengths, min_tokens: int = 1) -> None:
        self.setup, self.lengths = setup, lengths
        new_lens, kv_lens = np.array(lengths, np.int32).T
        num_tokens = 1 << (max(int(new_lens.sum()), min_tokens) - 1).bit_length()
        max_seqs = max(min(num_tokens, 256), len(lengths))
        table = np.zeros((max_seqs, setup.max_pages), np.int32)
        is_used = np.arange(setup.max_pages) * PAGE_SIZE < kv_lens[:, None]
        table[: len(lengths)][is_used] = np.random.default_rng(0).permutation(setup.num_pages)[
            : is_used.sum()
        ]
        spare = max_seqs - len(lengths)
        starts = np.pad(new_lens, (1, spare)).cumsum(dtype=np.int32)
        self.batch = jax.device_put(
            PagedBatch(table, np.pad(kv_lens, (0, spare)), starts, np.int32(len(lengths)))
        )
        # Each layer has its own queries, or XLA would compute only one of them.
        self.qs = [
            random_normal(100 + i, (num_tokens, setup.q_heads, setup.head_dim))
            for i in range(setup.num_layers)
        ]
        self.k, self.v = (
            random_normal(seed, (num_tokens, setup.kv_heads, setup.head_dim)) for seed in (98, 99)
        )

    def min_bytes(self, cache: KVCache) -> int:
        """Every live key and value, query and output once, and the new keys and values in as well as out."""
        token_bytes = sum(buffer.nbytes for buffer in cache.buffers) // (cache.num_pages * PAGE_SIZE)
        share_of_v = (self.setup.value_dim or self.setup.head_dim) / self.setup.head_dim
        new_bytes = (
            int((1 + share_of_v) * self.qs[0][0].nbytes) + (1 if cache.value_dim else 2) * self.k[0].nbytes
        )
        return sum(total * token_bytes + new * new_bytes for new, total in self.lengths)

    def flops(self) -> int:
        scores = sum(new * total - new * (new - 1) // 2 for new, total in self.lengths)
        setup = self.setup
        return 2 * scores * setup.q_heads * (setup.head_dim + (setup.value_dim or setup.head_dim))

    def compile(self, attend: Attend, caches: list[KVCache]) -> jax.stages.Compiled:
        def step(
            qs: list[jax.Array], k: jax.Array, v: jax.Array, caches: list[KVCache], batch: PagedBatch
        ) -> tuple[list[jax.Array], list[KVCache]]:
            outs, caches, values = [], list(caches), None if self.setup.value_dim else v
            for layer, q in enumerate(qs):
                out, caches[layer % len(caches)] = attend(q, k, values, caches[layer % len(caches)], batch)
                outs.append(out)
            return outs, caches

        return (
            jax.jit(step, donate_argnames="caches")
            .lower(self.qs, self.k, self.v, caches, self.batch)
            .compile()
        )

    def run(self, program: jax.stages.Compiled, caches: list[KVCache]) -> Any:
        """Each layer's output. `caches` is updated in place."""
        outs, caches[:] = program(self.qs, self.k, self.v, caches, self.batch)
        return outs
