"""The engine's choices where an option leaves a size open: the context, the batch, pages and buckets."""

from typing import NamedTuple

from pagejax.models import CausalLM, ModelShape
from pagejax.models.decoder import Decoder
from pagejax.runtime.device.setup.target import Target
from pagejax.runtime.device.step_buffer import Bucket
from pagejax.runtime.values.options import EngineOptions


class BatchSizes(NamedTuple):
    """Per rank."""

    max_num_seqs: int
    max_num_batched_tokens: int
    page_size: int
    buckets: tuple[Bucket, ...]
    can_skip: bool  # the model's last layers, for tokens whose hidden state nobody reads

    def bucket_for(
        self, num_tokens: int, decode_only: bool, num_rows: int = 0, reads_all: bool = False
    ) -> Bucket:
        """`reads_all` if the step needs the hidden state of more tokens than each sequence's last."""
        alike = (b for b in self.buckets if b.decode_only == decode_only and not (reads_all and b.last_only))
        return next(b for b in alike if b.num_tokens >= num_tokens and b.num_rows >= num_rows)


def wanted_model_len(options: EngineOptions, shape: ModelShape) -> int:
    """The context, before the cache's size has its say."""
    if (length := options.max_model_len or shape.max_model_len) > shape.max_model_len:
        raise ValueError(f"max_model_len is {length}, beyond the model's {shape.max_model_len}.")
    return length


def batch_sizes(options: EngineOptions, target: Target, max_model_len: int, module: CausalLM) -> BatchSizes:
    """The default of `max_num_seqs` yields to a given `max_num_batched_tokens`, and the other way round."""
    default_seqs, default_tokens = (64, 512) if target.platform == "cpu" else (256, 2048)
    num_tokens = options.max_num_batched_tokens or max(default_tokens, options.max_num_seqs or 0)
    num_seqs = options.max_num_seqs or min(default_seqs, num_tokens)
    page_size = options.page_size or _default_page_size(target.backend, num_seqs, max_model_len)
    # Adapters and routed experts are laid out by the step's own tokens.
    can_skip = not (options.enable_lora or options.enable_return_routed_experts) and _ends_in_readers(module)
    buckets = _make_buckets(options, target.platform, num_seqs, num_tokens, page_size, can_skip)
    return BatchSizes(num_seqs, num_tokens, page_size, buckets, can_skip)


def resized(
    batch: BatchSizes, options: EngineOptions, target: Target, num_seqs: int, num_parts: int
) -> BatchSizes:
    """Once the cache has had its say: on the slots, and on the entries that a new page takes in a table."""
    sizes = (num_seqs, batch.max_num_batched_tokens, batch.page_size)
    buckets = _make_buckets(options, target.platform, *sizes, batch.can_skip)
    buckets = tuple(b._replace(num_table_writes=num_parts * b.num_table_writes) for b in buckets)
    return batch._replace(max_num_seqs=num_seqs, buckets=buckets)


def _ends_in_readers(module: CausalLM) -> bool:
    return isinstance(module, Decoder) and module.num_keeping_layers < len(module.layers)


def _default_page_size(backend: str, max_num_seqs: int, max_model_len: int) -> int:
    page_size = 16
    if backend == "tpu":  # its page table must fit in scalar memory
        from pagejax.pallas_kernels.attention.tpu.backend import MAX_PAGE_TABLE_ENTRIES

        while max_num_seqs * -(-max_model_len // page_size) > max(MAX_PAGE_TABLE_ENTRIES, max_num_seqs):
            page_size *= 2
    return page_size


def _make_buckets(
    options: EngineOptions,
    platform: str,
    max_num_seqs: int,
    max_num_tokens: int,
    page_size: int,
    can_skip: bool,
) -> tuple[Bucket, ...]:
    """The decode-only buckets and then the mixed ones, each from the smallest up."""
    num_drafts = options.num_speculative_tokens
    if platform == "cpu":
        decode_sizes = _doubling(1, max_num_seqs)
        mixed_sizes = _doubling(4 if num_drafts else 16, max_num_tokens)
    else:
        # A small step waits for the weights, so its padding is free. A large one pays for every token.
        decode_sizes = _doubling(8, max_num_seqs)
        mixed_sizes = _doubling(64, max_num_tokens)
        mixed_sizes = sorted({*mixed_sizes, *(size * 3 // 4 for size in mixed_sizes if size >= 512)})
    if options.max_inter_token_ms:  # a step shrinks by whole buckets, so halving would waste half the promise
        between = (size * 3 // 2 for size in _doubling(16 if platform == "cpu" else 128, max_num_tokens))
        mixed_sizes = sorted({*mixed_sizes, *(size for size in between if size < max_num_tokens)})

    def bucket(num_tokens: int, decode_only: bool, rows_each: int = 1) -> Bucket:
        num_seqs, num_rows = min(num_tokens, max_num_seqs), min(num_tokens, max_num_seqs * rows_each)
        return Bucket(num_tokens, num_seqs, num_rows, num_tokens // page_size + 2 * num_seqs, decode_only)

    # A plain prefill should not pay for drafts' rows of logits, nor for every token's hidden state.
    mixed = []
    for size in mixed_sizes:
        lean = bucket(size, False)._replace(last_only=can_skip and size > max_num_seqs)
        mixed += [lean, bucket(size, False, 1 + num_drafts)]
    return (*(bucket(size, True) for size in decode_sizes), *dict.fromkeys(mixed))


def _doubling(first: int, last: int) -> list[int]:
    sizes = []
    while first < last:
        sizes.append(first)
        first *= 2
    return [*sizes, last]
