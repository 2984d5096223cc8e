"""Whose results a step gives, as arrays: what the packer hands to the ledger."""

from array import array
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from pagejax.runtime.engine.sample import Sample

NO_SAMPLE = -1
"""The number that a row of padding carries."""


class Traits(NamedTuple):
    """What a step must know of a sample: integers for one, or arrays with an entry for each row of logits."""

    number: Any = NO_SAMPLE
    needs: Any = 0
    is_watched: Any = False
    num_alternatives: Any = 0  # the likeliest tokens whose logprobs it wants
    num_named: Any = 0  # the tokens whose logprobs it wants by id


class Rows(NamedTuple):
    """A row is an index into the step's logits, of all ranks together."""

    slots: np.ndarray  # for each row, among the slots of all ranks; padding has the one after the last
    traits: Traits
    scored: list[list[tuple[Sample, int]]]  # for each rank's prompt targets: the position in the prompt

    def where(self, mask: np.ndarray, numbered: Mapping[int, Sample]) -> list[tuple[int, Sample]]:
        """The rows in `mask`, with their samples."""
        (rows,) = mask.nonzero()
        pairs = zip(rows.tolist(), self.traits.number[rows].tolist(), strict=True)
        return [(row, numbered[number]) for row, number in pairs]


def plain_array(typecode: str, values: np.ndarray) -> "array[Any]":
    """The standard library's array, which pickles in a tenth of the time and needs no NumPy to read."""
    return array(typecode, values.astype(typecode, copy=False).tobytes())
