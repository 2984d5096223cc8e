"""Reads the sampler's scores into the dictionaries that callers see."""

import math
from collections.abc import Iterable

import numpy as np

from pagejax.runtime.device.sampler import Scores
from pagejax.runtime.device.setup.blueprint import SCORE_ROWS
from pagejax.runtime.engine.packing import RankRows
from pagejax.runtime.engine.sample import Sequence
from pagejax.runtime.text.tokenizer import Tokenizer
from pagejax.runtime.values.outputs import Logprob, Logprobs


class HostScores:
    """One program's scores for all ranks, copied to the host."""

    def __init__(self, scores: Scores, num_ranks: int, tokenizer: Tokenizer | None) -> None:
        self._arrays = [np.asarray(array).reshape(num_ranks, -1, *array.shape[1:]) for array in scores]
        self._tokenizer = tokenizer

    def at(self, rank: int, row: int, token: int, num_alternatives: int, detokenize: bool) -> Logprobs:
        logprob, token_rank, top_ids, top_logprobs = (array[rank, row].tolist() for array in self._arrays)
        entries = {token: Logprob(logprob, token_rank, self._text(token, detokenize))}
        for place in range(num_alternatives):
            if (other := top_ids[place]) != token and top_logprobs[place] > -np.inf:
                entries[other] = Logprob(top_logprobs[place], place + 1, self._text(other, detokenize))
        return entries

    def _text(self, token: int, detokenize: bool) -> str | None:
        if self._tokenizer is None or not detokenize:
            return None
        return self._tokenizer.token_bytes(token).decode(errors="replace")


def record_prompt_logprobs(rows: Iterable[RankRows], chunks: list[HostScores]) -> list[Sequence]:
    """Returns the sequences that met a NaN. With `max_tokens=0`, no sampled token would show it."""
    failed = {}
    for rank, rank_rows in enumerate(rows):
        for index, (sequence, position) in enumerate(rank_rows.scored):
            request, (chunk, row) = sequence.request, divmod(index, SCORE_ROWS)
            known, params = request.prompt_logprobs, request.params
            # A sequence that was preempted scores its first positions again.
            if known is not None and len(known) == position and sequence.finish_reason is None:
                token = request.prompt_token_ids[position]
                logprobs = chunks[chunk].at(rank, row, token, params.prompt_logprobs or 0, params.detokenize)
                if math.isnan(logprobs[token].logprob):
                    failed[sequence.id] = sequence
                else:
                    known.append(logprobs)
    return list(failed.values())
