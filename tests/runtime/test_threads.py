"""Rollouts from several threads, and weights that change under them."""

import concurrent.futures
import contextlib
import time

import jax
import numpy as np
import pytest

from tests.support.engines import assert_greedy, drain, generate, greedy, output_logits, prompt, tokens_of


@pytest.fixture
def pool():
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        yield pool


@contextlib.contextmanager
def held(llm, num_requests):
    """Steps do nothing until the block ends, which it does only once the engine has these requests."""
    engine = llm.engine
    engine.step = lambda: time.sleep(0.001) or []

    def wait():
        deadline = time.monotonic() + 30
        while engine.stats().num_waiting < num_requests:
            assert time.monotonic() < deadline
            time.sleep(0.001)

    try:
        yield wait
        wait()
    finally:
        del engine.step


def test_threads_share_steps_and_each_gets_its_own_answers(llm, dense, pool):
    lengths, before = [5, 30, 12, 30], llm.engine.stats().num_steps
    with held(llm, 4):
        calls = [pool.submit(generate, llm, prompt(seed, 3), greedy(n)) for seed, n in enumerate(lengths)]
    for seed, (call, length) in enumerate(zip(calls, lengths, strict=True)):
        assert call.result(60)[0].prompt_token_ids == prompt(seed, 3)
        assert_greedy(dense, call.result(), length)
    assert llm.engine.stats().num_steps - before <= 32


def test_calls_come_and_go_beside_a_trainer(tight, llm, dense, pool):
    work = [([prompt(n, 9)] * (1 + n % 2), greedy(3 + n % 7, temperature=1, seed=n)) for n in range(24)]
    calls = [pool.submit(generate, tight, *each) for each in work]
    while concurrent.futures.wait(calls, timeout=0.02).not_done:
        tight.update_params(dense.params, keep_kv=sum(call.done() for call in calls) % 2 == 0)
    assert [tokens_of(call.result()) for call in calls] == [tokens_of(generate(llm, *each)) for each in work]


def test_open_calls_wait_out_a_sleep_and_new_ones_are_refused(llm, dense, pool):
    with held(llm, 2) as wait:
        calls = [pool.submit(generate, llm, prompt(seed, 3), greedy(6)) for seed in range(2)]
        wait()
        llm.sleep()
    try:
        with pytest.raises(RuntimeError, match="wake_up"):
            generate(llm, "a", greedy(1))
        assert not concurrent.futures.wait(calls, timeout=0.05).done
    finally:
        llm.wake_up()
    for call in calls:
        assert_greedy(dense, call.result(60), 6)


def test_a_failed_step_fails_every_call_in_it(llm, dense, pool, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(llm.engine.runner, "launch", lambda *_: 1 / 0)
        with held(llm, 3):
            calls = [pool.submit(generate, llm, "a", greedy(6)) for _ in range(3)]
        errors = [call.exception(60) for call in calls]
    assert all(isinstance(error.__cause__ or error, ZeroDivisionError) for error in errors)
    assert_greedy(dense, generate(llm, prompt(1, 3), greedy(3)), 3)


def test_an_interrupted_call_leaves_the_others_running(llm, dense, pool, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    requests = [llm.engine.prepare_request(f"mine{n}", "a", greedy(n)) for n in (2, 400)]
    with held(llm, 3):
        interrupted = pool.submit(llm._shared.run, requests, interrupt)
        other = pool.submit(generate, llm, prompt(1, 3), greedy(20))
    assert isinstance(interrupted.exception(60), KeyboardInterrupt)
    assert_greedy(dense, other.result(60), 20)


@pytest.mark.parametrize("keep_kv", [False, True])
def test_each_token_says_which_weights_made_it(llm, dense, keep_kv):
    """Only the first layer's values change, so the KV that was kept shows in every later token."""
    params = jax.tree.map(lambda leaf: leaf, dense.params)
    params["layers"]["0"]["self_attn"]["v_proj"]["weight"] *= -1
    other, engine, given = dense.with_params(params), llm.engine, prompt(1, 14)
    old = generate(llm, given, greedy(1))[0].weight_version
    engine.add_request("a", given, greedy(9))
    early = [engine.step()[0] for _ in range(3)][-1]
    try:
        llm.update_params(params, keep_kv=keep_kv)
        (output,) = drain(engine).values()
        (later,) = generate(llm, given, greedy(3))
    finally:
        llm.update_params(dense.params)
    sample = output.outputs[0]
    assert early.outputs[0].weight_versions == [old] * 3
    assert sample.weight_versions == [old] * 4 + [old + 1] * 5  # the fourth was in flight
    assert output.metrics.num_preemptions == (not keep_kv)
    by_old, by_new = (output_logits(model, output).argmax(-1).tolist() for model in (dense, other))
    assert sample.token_ids[:4] == by_old[:4] and sample.token_ids[4:] != by_old[4:]
    assert (sample.token_ids[4:] == by_new[4:]) == (not keep_kv)
    assert_greedy(other, [later], 3)  # no page of the old weights has reached the prefix cache
    assert later.outputs[0].weight_versions == [old + 1] * 3


def test_kept_kv_is_the_old_weights_kv(llm, dense):
    """A new head changes no KV, so keeping it gives exactly the new model's tokens."""
    params = dense.params | {"lm_head": {"weight": np.roll(dense.params["lm_head"]["weight"], 1, 0)}}
    llm.engine.add_request("a", prompt(1, 14), greedy(9))
    llm.engine.step()
    try:
        llm.update_params(params, keep_kv=True)
        (output,) = drain(llm.engine).values()
    finally:
        llm.update_params(dense.params)
    expected = output_logits(dense.with_params(params), output).argmax(-1).tolist()
    assert output.outputs[0].token_ids[2:] == expected[2:]
