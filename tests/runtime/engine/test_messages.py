"""Only plain values cross between the text and the step loop."""

import gc
import io
import os
import pickle

import pytest

from pagejax import SamplingParams, StructuredOutputsParams
from pagejax.runtime.engine.sample import Sample
from pagejax.runtime.text.output_builder import OutputBuilder
from tests.support.engines import drain, generate, greedy, prompt, tokens_of
from tests.support.lines import count_lines

PARAMS = [
    greedy(12, logprobs=2, prompt_logprobs=1),
    SamplingParams(n=3, seed=1, max_tokens=12, presence_penalty=1, stop_token_ids=[5]),
    SamplingParams(seed=2, max_tokens=12, structured_outputs=StructuredOutputsParams(regex="[a-f]{9}")),
    greedy(12, logit_bias={120: 100}, stop="xxx"),
    greedy(0),
]


class OnlyValues(pickle.Unpickler):
    def find_class(self, module, name):
        is_value = module.startswith(("pagejax.runtime.values.", "pagejax.scheduler.request"))
        assert is_value or module == "array", (module, name)
        return super().find_class(module, name)


def sent(message):
    return OnlyValues(io.BytesIO(pickle.dumps(message))).load()


def content(output):
    samples = [(s.text, s.token_ids, s.finish_reason, s.stop_reason) for s in output.outputs]
    rows = [*(output.prompt_logprobs or [None])[1:], *(output.outputs[0].logprobs or [])]
    return samples, [(token, pytest.approx(e.logprob, abs=1e-4)) for row in rows for token, e in row.items()]


def test_the_two_sides_give_the_engines_outputs_through_pickles_alone(llm, tight):
    prompts = [prompt(index, 9) for index in range(len(PARAMS))]
    loop, outputs, finished = tight.engine._loop, OutputBuilder(llm.get_tokenizer()), {}
    for index, pair in enumerate(zip(prompts, PARAMS, strict=True)):
        request = tight.engine.prepare_request(str(index), *pair)
        outputs.open(request)
        loop.submit(sent(request))
    while loop.has_samples:
        loop.step()
        loop.end(sent(outputs.apply(sent(loop.take_updates()))))
        finished |= {output.request_id: output for output in outputs.report() if output.finished}
    loop.commit_in_flight()
    assert any(output.metrics.num_preemptions for output in finished.values())
    expected = generate(llm, prompts, PARAMS)
    assert [content(finished[str(index)]) for index in range(len(PARAMS))] == list(map(content, expected))


def test_a_steady_step_runs_no_python_per_request_and_sends_one_message(llm):
    def lines(num_requests):
        for index in range(num_requests):
            params = greedy(8, logprobs=2, temperature=1, top_k=5, presence_penalty=1)
            llm.engine.add_request(str(index), [index], params)
        llm.engine.step()
        count = count_lines(llm.engine.loop.step, within=f"{os.sep}pagejax{os.sep}")
        (message,) = llm.engine.loop.take_updates()
        assert len(message.token_ids) == len(message.scores.ranks) == num_requests
        llm.engine.reset()
        return count

    assert lines(3) == lines(4) > 50


def test_running_a_request_leaves_it_as_it_was(llm):
    request = llm.engine.prepare_request("a", "Hello", PARAMS[2])
    before, runs = sent(request), []
    for _ in range(2):
        llm.engine.submit(request)
        runs.append(tokens_of(drain(llm.engine).values()))
    assert (request, runs[0]) == (before, runs[1])


def test_an_ended_request_is_freed_without_the_collector(llm):
    gc.collect()
    before = sum(type(each) is Sample for each in gc.get_objects())
    gc.disable()
    try:
        generate(llm, [prompt(1, 5)] * len(PARAMS), PARAMS)
        assert sum(type(each) is Sample for each in gc.get_objects()) == before
    finally:
        gc.enable()
