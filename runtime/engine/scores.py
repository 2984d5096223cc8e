"""Reads the sampler's scores from the device."""

from collections.abc import Sequence

import numpy as np

from pagejax.runtime.device.sampler import Scores
from pagejax.runtime.engine.sample import Sample
from pagejax.runtime.values.messages import TokenScore
from pagejax.runtime.values.sampling_params import SamplingParams


def wanted_ids(rows_by_rank: Sequence[Sequence[Sample]], num_rows: int) -> np.ndarray | None:
    """int32 [ids, ranks * rows]: each row's `logprob_token_ids`, if any row has some."""
    wanted = {
        row: sample.params.logprob_token_ids
        for rank, samples in enumerate(rows_by_rank)
        for row, sample in enumerate(samples, rank * num_rows)
        if sample.params.logprob_token_ids
    }
    if not wanted:
        return None
    columns = np.zeros((max(map(len, wanted.values())), len(rows_by_rank) * num_rows), np.int32)
    for row, token_ids in wanted.items():
        columns[: len(token_ids), row] = token_ids
    return columns


class ScoreReader:
    """One program's scores for all ranks, and those of each of `wanted_ids`."""

    def __init__(self, scores: Scores, num_ranks: int, wanted: Sequence[Scores] = ()) -> None:
        self._arrays = [np.asarray(array).reshape(num_ranks, -1, *array.shape[1:]) for array in scores]
        self._wanted = [ScoreReader(each, num_ranks) for each in wanted]

    def at(self, rank: int, row: int, num_alternatives: int) -> TokenScore:
        logprob, token_rank = (array[rank, row].item() for array in self._arrays[:2])
        top_ids, top_logprobs = (array[rank, row, :num_alternatives].tolist() for array in self._arrays[2:])
        return TokenScore(logprob, token_rank, top_ids, top_logprobs)

    def of_sampled(self, rank: int, row: int, params: SamplingParams) -> TokenScore:
        if not (token_ids := params.logprob_token_ids):
            return self.at(rank, row, params.logprobs or 0)
        wanted = [reader.at(rank, row, 0) for reader in self._wanted[: len(token_ids)]]
        logprobs, ranks = [each.logprob for each in wanted], [each.rank for each in wanted]
        return TokenScore(*self.at(rank, row, 0)[:2], list(token_ids), logprobs, ranks)
