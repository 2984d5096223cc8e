"""Reads the sampler's scores from the device."""

from collections.abc import Sequence

import numpy as np

from pagejax.runtime.device.sampler import Scores
from pagejax.runtime.engine.rows import plain_array
from pagejax.runtime.engine.sample import Sample
from pagejax.runtime.values.messages import ScoreColumns, TokenScore


def wanted_ids(naming: Sequence[tuple[int, Sample]], num_rows: int) -> np.ndarray | None:
    """int32 [ids, rows]: the `logprob_token_ids` of these rows' samples, if there are any."""
    if not naming:
        return None
    wanted = {row: sample.params.logprob_token_ids or () for row, sample in naming}
    columns = np.zeros((max(map(len, wanted.values())), num_rows), np.int32)
    for row, token_ids in wanted.items():
        columns[: len(token_ids), row] = token_ids
    return columns


def read_scores(scores: Scores, rows: np.ndarray, num_alternatives: np.ndarray) -> ScoreColumns:
    """Of `rows`, each with its own number of alternatives."""
    logprobs, ranks, top_ids, top_logprobs = map(np.asarray, scores)
    width = min(num_alternatives.max(initial=0), top_ids.shape[1])
    is_wanted = np.arange(width) < num_alternatives[:, None]
    return ScoreColumns(
        plain_array("f", logprobs[rows]),
        plain_array("i", ranks[rows]),
        plain_array("q", np.concatenate([[0], is_wanted.sum(1).cumsum()])),
        plain_array("i", top_ids[rows, :width][is_wanted]),
        plain_array("f", top_logprobs[rows, :width][is_wanted]),
        {},
    )


def with_own_choices(score: TokenScore, sample: Sample, row: int, wanted: Sequence[Scores]) -> TokenScore:
    """`score` with the alternatives that the sample names. `wanted` has the scores of `wanted_ids`."""
    token_ids = list(sample.params.logprob_token_ids or ())
    logprobs = [np.asarray(each.logprob)[row].item() for each in wanted[: len(token_ids)]]
    ranks = [np.asarray(each.rank)[row].item() for each in wanted[: len(token_ids)]]
    return TokenScore(score.logprob, score.rank, token_ids, logprobs, ranks)
