"""How the TPU kernel cuts a call into tiles, and what those tiles take of the chip's vector memory."""

import dataclasses

import jax
from jax.experimental.pallas import tpu as pltpu

from pagejax.pallas_kernels.attention.backends import StoredKV
from pagejax.pallas_kernels.attention.options import AttentionOptions

LANES = 128
SUBLANES = 16  # rows in a vector register of bfloat16, so every window of query rows starts at a multiple
NUM_SLOTS = 3  # KV blocks in VMEM: one is fetched, one is attended to, and one drains its new tokens

_MIB = 1 << 20


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Targets:
    """What the tiles aim at on one chip. A row is one query head of one token."""

    vmem_bytes: int = 40 * _MIB  # for the buffers; the compiler's temporaries come on top
    decode_block_bytes: int = 2 * _MIB  # long enough in flight to hide the latency of the next DMA
    tile_rows: int = 1024  # per KV head, which is a prefill's FLOPs per byte of bfloat16 that it fetches
    prefill_rows: int = 512
    prefill_kv: int = 512


# By TPU generation. They follow from each chip's published rates and memory; none was timed on a chip.
_TARGETS = {
    4: _Targets(
        vmem_bytes=8 * _MIB, decode_block_bytes=_MIB, tile_rows=512, prefill_rows=256, prefill_kv=256
    ),
    5: _Targets(tile_rows=512),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Window:
    """The scores of one step of the softmax: for this many KV heads, query rows against cached tokens."""

    heads: int
    rows: int
    kv: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tiling:
    tokens: int  # of the flat batch, per grid step
    decode: Window
    prefill: Window | None  # None when the call has decodes only
    vmem_limit_bytes: int

    @property
    def max_kv(self) -> int:
        return max(self.decode.kv, self.prefill.kv if self.prefill else 0)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def choose_tiling(
    q: jax.Array, cache: StoredKV, max_context: int, has_sinks: bool, options: AttentionOptions
) -> Tiling:
    """The caller's block sizes where given, else the chip's targets; both rounded to what it can tile."""
    generation = pltpu.get_tpu_info().generation if pltpu.is_tpu_device() else 0
    targets, hints = _TARGETS.get(generation, _Targets()), options.block_sizes
    num_tokens, q_heads, head_dim = q.shape
    group = q_heads // cache.num_kv_heads
    kv_bytes = cache.buffers[0].shape[-1] * cache.dtype.itemsize  # of one token

    def kv_block(hint: int | None, default: int) -> int:
        longest = max_context
        if options.sliding_window is not None:
            longest = min(longest, options.sliding_window + cache.page_size + num_tokens)
        fitting = _power_of_two_below(targets.vmem_bytes // (2 * NUM_SLOTS * kv_bytes))
        return round_up(min(hint or min(default, fitting), longest), max(LANES, cache.page_size))

    decode_kv = kv_block(
        hints.decode_kv, min(_power_of_two_below(targets.decode_block_bytes // kv_bytes), 2048)
    )
    prefill_kv = 0 if options.decode_only else kv_block(hints.prefill_kv, targets.prefill_kv)
    block_bytes = NUM_SLOTS * max(decode_kv, prefill_kv) * kv_bytes

    # Per token of a tile: two buffers each of q, the output and the new K and V, and the softmax's state.
    lanes = round_up(head_dim, LANES)
    token_bytes = q_heads * (4 * lanes * q.dtype.itemsize + 4 * (lanes + 2 * LANES)) + 2 * kv_bytes
    token_bytes += has_sinks * q_heads * 2 * 4 * LANES
    fitting = _power_of_two_below((targets.vmem_bytes - block_bytes) // token_bytes)
    tokens = hints.prefill_q or min(_power_of_two_below(targets.tile_rows // group), fitting)
    tokens = round_up(min(tokens, num_tokens), SUBLANES)
    buffer_bytes = block_bytes + tokens * token_bytes
    if generation and buffer_bytes > (capacity := pltpu.get_tpu_info().vmem_capacity_bytes):
        raise ValueError(
            f"The tpu backend needs {buffer_bytes // _MIB} MiB of vector memory for {q_heads} query heads of "
            f"{head_dim}, and this chip has {capacity // _MIB}. Raise tensor_parallel_size, lower any "
            "block_sizes, or use the xla backend."
        )

    # A group that does not divide the sublanes can straddle two registers.
    decode_rows = round_up(group, SUBLANES) + (SUBLANES if SUBLANES % group and group % SUBLANES else 0)
    prefill = Window(heads=1, rows=min(targets.prefill_rows, tokens * group), kv=prefill_kv)
    # A decode loads K and V of all heads at once, in the dtype of its products, and masks or splits them.
    loaded_bytes = 2 * cache.num_kv_heads * lanes * max(q.dtype.itemsize, cache.dtype.itemsize)
    temporaries = 4 * _MIB + 16 * prefill.rows * prefill.kv + 2 * decode_kv * loaded_bytes
    return Tiling(
        tokens=tokens,
        # A decode's products are tiny: with all heads at once, the latency of one hides behind the others.
        decode=Window(heads=cache.num_kv_heads, rows=decode_rows, kv=decode_kv),
        prefill=None if options.decode_only else prefill,
        vmem_limit_bytes=buffer_bytes + temporaries,
    )


def _power_of_two_below(size: int) -> int:
    return 1 << (max(size, 1).bit_length() - 1)
