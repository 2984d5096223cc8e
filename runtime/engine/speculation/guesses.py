"""What speculation keeps of one sample."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from pagejax.runtime.engine.speculation.governor import Acceptance
from pagejax.runtime.engine.speculation.ngram import NgramDrafter


@dataclasses.dataclass(slots=True, eq=False)
class Reading:
    """How far the draft model has read a sample since it was last admitted."""

    rank: int
    cached_pages: Sequence[int]  # its hit in the prefix cache, which the draft model may have read before
    num_read: int = 0  # leading tokens whose draft KV is in its pages
    num_labelled: int = 0  # leading pages that are known by their label
    label: int = 0  # that of the last of those
    num_listed: int = 0  # leading pages that are in the draft model's page table
    controls: np.ndarray | None = None  # once its slot is set up
    needs: int = 0
    is_begun: bool = False


@dataclasses.dataclass(slots=True, eq=False)
class Guesses:
    max_len: int  # of prompt and output together
    acceptance: Acceptance = dataclasses.field(default_factory=Acceptance)
    ngram: NgramDrafter | None = None
    reading: Reading | None = None
