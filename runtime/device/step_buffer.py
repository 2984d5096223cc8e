"""The shapes of a step, and the layout of the one int32 buffer that carries it to the device."""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

SCORE_ROWS = 64
"""Prompt logprobs are computed this many tokens at a time, which bounds their memory."""


class Bucket(NamedTuple):
    """The static sizes of one model program, per rank."""

    num_tokens: int
    num_seqs: int
    num_rows: int  # of logits: one for each token that is sampled
    num_table_writes: int
    decode_only: bool
    last_only: bool = False  # the final layers that keep nothing see only each sequence's last token


class StepInputs(NamedTuple):
    """One rank's buffer, split into its parts: NumPy views on the host, slices on the device."""

    num_seqs: Any  # [1]
    query_starts: Any  # [seqs + 1]
    kv_lens: Any  # [seqs]
    slots: Any  # [seqs]
    continues: Any  # [seqs], 1 where the input is the slot's last sampled token, which is on the device
    state_sources: Any  # [seqs], the row of recurrent state that each reads
    state_targets: Any  # [seqs], and the one that it writes
    token_ids: Any  # [tokens]
    table_indices: Any  # [table writes], into the flattened page table; out of range for padding
    table_pages: Any  # [table writes]
    row_tokens: Any  # [rows], the index of the token that each row of logits follows
    row_controls: Any  # [rows * NUM_CONTROLS]

    @staticmethod
    def sizes(bucket: Bucket) -> tuple[int, ...]:
        tokens, seqs, rows, writes = bucket[:4]
        return 1, seqs + 1, *[seqs] * 5, tokens, writes, writes, rows, rows * NUM_CONTROLS

    @classmethod
    def split(cls, buffer: np.ndarray | jax.Array, bucket: Bucket) -> "StepInputs":
        edges = itertools.accumulate(cls.sizes(bucket), initial=0)
        return cls(*(buffer[start:end] for start, end in itertools.pairwise(edges)))


class Controls(NamedTuple):
    """How a row is sampled: Python numbers on the host, arrays [rows] on the device."""

    temperature: Any = 0.0
    top_p: Any = 1.0
    min_p: Any = 0.0
    presence_penalty: Any = 0.0
    frequency_penalty: Any = 0.0
    repetition_penalty: Any = 1.0
    top_k: Any = 0
    key_high: Any = 0
    key_low: Any = 0
    slot: Any = 2**30  # out of range, so that a padding row writes nowhere
    has_tables: Any = 0  # 1 if the slot's rows of the token tables are this sequence's
    num_counted: Any = 0  # the tokens before this position were counted when those rows were loaded
    min_length: Any = 0  # no stop token may stand before this position
    prompt_length: Any = 0  # 0 unless the slot's row of the histories is this sequence's
    position: Any = 0  # of the row's input token; the step fills in this and the next
    input_token: Any = 0

    def encode(self) -> np.ndarray:
        floats = np.array(self[:_NUM_FLOATS], np.float32).view(np.int32)
        return np.concatenate([floats, np.array(self[_NUM_FLOATS:], np.int32)])

    @classmethod
    def decode(cls, rows: jax.Array) -> "Controls":
        """From [rows, NUM_CONTROLS], the stacked results of `encode`."""
        floats = jax.lax.bitcast_convert_type(rows[:, :_NUM_FLOATS], jnp.float32)
        return cls(*floats.T, *rows[:, _NUM_FLOATS:].T)


_NUM_FLOATS = Controls._fields.index("top_k")
NUM_CONTROLS = len(Controls._fields)
