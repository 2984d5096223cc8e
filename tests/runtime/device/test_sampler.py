"""The sampler's stages against plain NumPy, on a vocabulary that no block size divides."""

import functools

import jax
import numpy as np
import pytest

from pagejax.runtime.device import sampler
from pagejax.runtime.device.step_buffer import Controls
from tests.support.engines import log_softmax

pytestmark = pytest.mark.optimised

VOCAB = 6001
draw = jax.jit(sampler.draw)


@pytest.fixture(scope="module", params=[1, 4], ids="{} bits a pass".format)
def truncate(request):
    return jax.jit(functools.partial(sampler.truncate, bits_per_pass=request.param))


def random_logits(num_rows):
    return (3 * np.random.RandomState(0).standard_normal((num_rows, VOCAB))).astype(np.float32)


def rows(controls):
    return np.stack([each.encode() for each in controls])


def draw_many(logits, count, **controls):
    encoded = rows(Controls(key_low=index % 50, position=index // 50, **controls) for index in range(count))
    return np.asarray(draw(np.tile(logits, (count, 1)), encoded, np.zeros(1, np.int32))[0])


def test_top_k_keeps_exactly_k(truncate):
    limits, logits = [1, 2, 50, 3000, VOCAB - 1, 0], random_logits(6)
    kept = np.isfinite(
        truncate(logits, rows(Controls(temperature=0.7, top_k=k) for k in limits), np.array([True]))
    )
    for row, limit in enumerate(limits):
        assert set(np.flatnonzero(kept[row])) == set(np.argsort(-logits[row])[: limit or VOCAB])


def test_top_p_keeps_the_shortest_head_that_reaches_p(truncate):
    limits, logits = [1e-9, 0.3, 0.5, 0.9, 0.99, 1.0], random_logits(6)
    kept = np.isfinite(
        truncate(logits, rows(Controls(temperature=1.3, top_p=p) for p in limits), np.array([False]))
    )
    for row, limit in enumerate(limits):
        order = np.argsort(-logits[row])
        mass = np.cumsum(np.exp(log_softmax(logits[row].astype(np.float64) / 1.3))[order])
        assert set(np.flatnonzero(kept[row])) == set(
            order[: np.searchsorted(mass, limit) + 1 if limit < 1 else None]
        )


@pytest.mark.parametrize(
    ("controls", "expected"),
    [
        ({"temperature": 1.0}, [0.4, 0.4, 0.15, 0.05]),
        ({"temperature": 0.5}, np.array([0.16, 0.16, 0.0225, 0.0025]) / 0.345),
        ({"temperature": 1.0, "min_p": 0.2}, np.array([0.4, 0.4, 0.15, 0]) / 0.95),
    ],
)
def test_draws_follow_the_distribution(controls, expected):
    tokens, logits = [3, VOCAB - 1, 200, 700], np.full(VOCAB, -np.inf, np.float32)
    logits[tokens] = np.log([0.4, 0.4, 0.15, 0.05]) + 7
    counts = np.bincount(draw_many(logits, 4000, **controls), minlength=VOCAB)[tokens]
    expected = 4000 * np.array(expected)
    assert counts.sum() == 4000
    assert (np.abs(counts - expected) <= 4 * np.sqrt(expected)).all()


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_row_without_a_choice_is_flagged_alone(truncate, temperature):
    logits = random_logits(4)
    logits[0, 4000], logits[1, 17], logits[2] = np.nan, np.inf, -np.inf
    controls = rows([Controls(temperature=temperature, top_p=0.5)] * 4)
    tokens, _ = draw(truncate(logits, controls, np.array([False])), controls, np.zeros(1, np.int32))
    assert (np.asarray(tokens) == sampler.NOT_FINITE).tolist() == [True, True, True, False]


def test_scores_equal_a_full_sort():
    logits, tokens = random_logits(3), np.array([5, VOCAB - 1, 300])
    scores = jax.jit(sampler.score, static_argnums=2)(logits, tokens, 20)
    expected = log_softmax(logits.astype(np.float64))
    order = np.argsort(-expected)
    np.testing.assert_array_equal(scores.top_ids, order[:, :20])
    np.testing.assert_array_equal(scores.rank, (order == tokens[:, None]).argmax(-1) + 1)
    np.testing.assert_allclose(scores.logprob, expected[range(3), tokens], atol=1e-5)
