"""Ctrl-C on each line that a call runs leaves an engine that answers rightly."""

import linecache
import os
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pagejax import SamplingParams, StructuredOutputsParams
from tests.support.engines import assert_greedy, drain, generate, greedy, prompt, small_llm, tokens_of

PACKAGE = f"{os.sep}pagejax{os.sep}"


def traced(call, on_line):
    def trace(frame, event, _):
        if PACKAGE not in (name := frame.f_code.co_filename):
            return None
        # A tracer can raise between a `with` block and its exit, which a signal cannot.
        if event == "line" and not linecache.getline(name, frame.f_lineno).lstrip().startswith("with "):
            on_line((name, frame.f_lineno))
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(before)


def interrupt_each_line(call, check, stride=1):
    """Returns how many lines it has interrupted. `check` sees the traceback alive, as a notebook keeps it."""
    call()
    check()
    lines = {}
    traced(call, lines.setdefault)
    check()
    count = 0
    for target in list(lines)[::stride]:

        def interrupt(line, target=target):
            if line == target:
                raise KeyboardInterrupt

        try:
            traced(call, interrupt)
        except KeyboardInterrupt:
            count += 1
            try:
                check()
            except BaseException as error:
                error.add_note(f"after Ctrl-C at {target}")
                raise
        else:
            check()
    return count


@pytest.mark.parametrize("stride", [19, pytest.param(1, marks=pytest.mark.slow)])
def test_generate(tight, dense, stride):
    constraint = StructuredOutputsParams(regex="[a-f]{3}")
    params = [
        greedy(6, logprobs=1, prompt_logprobs=1),
        greedy(6, temperature=1, n=2, presence_penalty=1, top_p=0.9, stop="ab"),
        SamplingParams(structured_outputs=constraint),
    ]
    prompts = [prompt(1, 15), prompt(2, 15), "text"]
    expected = generate(tight, prompts[0], greedy(3))
    assert_greedy(dense, expected, 3)

    def check():
        assert not tight.engine.has_unfinished_requests()
        assert tight.engine.stats().ranks[0].num_held_pages == 0
        outputs = generate(tight, prompts, [greedy(3), greedy(1, temperature=1), params[2]])
        assert tokens_of(outputs)[:1] == tokens_of(expected)
        assert outputs[2].outputs[0].finish_reason == "stop"

    assert interrupt_each_line(lambda: generate(tight, prompts, params), check, stride) > 500 // stride


@pytest.mark.parametrize("stride", [17, pytest.param(1, marks=pytest.mark.slow)])
def test_the_calls_of_a_training_loop(folder, dense, stride):
    llm = small_llm(folder, num_pages=32, skip_tokenizer_init=True)
    engine = llm.engine
    models = [dense, dense.with_params(jax.tree.map(lambda x: jnp.asarray(np.roll(x, 1, 0)), dense.params))]

    def call():
        engine.add_request("a", prompt(1, 14), greedy(9))
        engine.add_request("b", prompt(2, 5), greedy(9))
        engine.step()
        engine.abort_request("b")
        llm.update_params(models[1].params)
        engine.step()
        llm.reset_prefix_cache()
        llm.sleep()
        llm.wake_up()

    def check():
        llm.wake_up()
        drain(engine)
        (model,) = (
            m for m in models if np.array_equal(m.params["norm"]["weight"], llm.params["norm"]["weight"])
        )
        assert_greedy(model, generate(llm, prompt(1, 14), greedy(3)), 3)
        assert engine.stats().ranks[0].num_held_pages == 0
        llm.update_params(dense.params)
        generate(llm, prompt(1, 14), greedy(1))  # so that a swap has pages to forget

    assert interrupt_each_line(call, check, stride) > 400 // stride
