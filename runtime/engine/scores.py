"""Reads the sampler's scores from the device."""

import numpy as np

from pagejax.runtime.device.sampler import Scores
from pagejax.runtime.values.messages import TokenScore


class ScoreReader:
    """One program's scores for all ranks."""

    def __init__(self, scores: Scores, num_ranks: int) -> None:
        self._arrays = [np.asarray(array).reshape(num_ranks, -1, *array.shape[1:]) for array in scores]

    def at(self, rank: int, row: int, num_alternatives: int) -> TokenScore:
        logprob, token_rank, top_ids, top_logprobs = (array[rank, row].tolist() for array in self._arrays)
        return TokenScore(logprob, token_rank, top_ids[:num_alternatives], top_logprobs[:num_alternatives])
