"""The experts that the engine reports, against those of the dense forward."""

import json

import jax
import numpy as np
import pytest
from absl import flags

from pagejax import SamplingParams
from pagejax.models import load_model
from pagejax.runtime.cli import generate as command
from pagejax.runtime.cli.arguments import parse
from tests.support.engines import drain, generate, greedy, prompt, small_llm, with_drafts
from tests.support.tiny import write_tiny_checkpoint

LENGTH = 64


def start(folder, family, **options):
    folder = write_tiny_checkpoint(folder, family, **options.pop("config", {}))
    options = {"num_pages": 12, "max_num_seqs": 2, "enable_return_routed_experts": True} | options
    return load_model(folder), small_llm(folder, **options)


def padded(output, sample):
    token_ids = output.prompt_token_ids + sample.token_ids
    return np.pad(token_ids, (0, LENGTH - len(token_ids)))[None]


def dense_experts(model, output, sample):
    length = len(output.prompt_token_ids) + max(len(sample.token_ids), 1) - 1
    return np.asarray(model.chosen_experts(padded(output, sample)))[0, :length]


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """Its first layer has no experts."""
    options = {"host_cache_gb": 0.001, "config": {"mlp_only_layers": [0]}, **with_drafts()}
    return start(tmp_path_factory.mktemp("mixture"), "qwen3_moe", **options)


def run_mixed_load(model, llm):
    """Prefixes that are shared, evicted and loaded again, repeats to draft from, stop strings and aborts."""
    engine, finished, random = llm.engine, {}, np.random.RandomState(0)
    for index in range(24):
        params = SamplingParams(
            n=1 + (index % 4 == 0),
            max_tokens=index % 13,
            temperature=index % 2,
            seed=index,
            allowed_token_ids=list(b"xy") if index % 3 else None,
            stop=["xxy"] * (index % 5 == 0),
        )
        own = (prompt(index % 3, 12) + list(b"xyxxyy") * 2)[: random.randint(2, 25)]
        engine.add_request(str(index), own, params, priority=random.randint(3))
        engine.add_request("aborted", own + prompt(index, 6), greedy(4))
        for _ in range(random.randint(1, 6)):
            finished |= {output.request_id: output for output in engine.step() if output.finished}
        engine.abort_request("aborted")
    finished |= drain(engine)
    assert engine.stats().num_preemptions and engine.stats().num_cached_tokens
    for output in (finished[str(index)] for index in range(24)):
        for sample in output.outputs:
            np.testing.assert_array_equal(sample.routed_experts, dense_experts(model, output, sample))


@pytest.mark.slow
def test_however_it_is_scheduled_each_token_has_its_experts(mixture):
    run_mixed_load(*mixture)
    stats = mixture[1].engine.stats()
    assert 0 < stats.num_accepted_draft_tokens < stats.num_draft_tokens


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
@pytest.mark.slow
def test_a_recurrent_state_and_experts_on_two_ranks(tmp_path):
    options = {"data_parallel_size": 2, "enable_expert_parallel": True, "num_pages": 10}
    run_mixed_load(*start(tmp_path, "qwen3_next", **options))


def test_tokens_keep_the_experts_that_made_them_and_a_trainer_replays_those(mixture):
    model, llm = mixture
    params = model.params
    router = params["layers"]["1"]["mlp"]["router"]
    router["weight"] = router["weight"][::-1]
    other, engine = model.with_params(params), llm.engine
    engine.add_request("a", prompt(9, 6), greedy(8, logprobs=0))
    while not engine.step():
        pass
    llm.update_params(params)
    output = drain(engine)["a"]
    llm.update_params(model.params)
    sample = output.outputs[0]
    num_old = 5 + sample.weight_versions.count(sample.weight_versions[0])
    old, new = (dense_experts(each, output, sample) for each in (model, other))
    assert num_old < len(new) and (old[:num_old] != new[:num_old]).any()
    np.testing.assert_array_equal(sample.routed_experts, np.concatenate([old[:num_old], new[num_old:]]))

    output = generate(llm, prompt(8, 6), greedy(8, logprobs=0))[0]
    sample = output.outputs[0]
    experts = np.pad(sample.routed_experts, [(0, LENGTH - 13), (0, 0), (0, 0)], constant_values=-1)[None]
    replayed = model.token_logprobs(padded(output, sample), routed_experts=experts)
    assert float(replayed[0, 5:13].sum()) == pytest.approx(sample.cumulative_logprob, abs=1e-4)


def test_the_binary_writes_them_as_lists(mixture, monkeypatch, capfd):
    llm, flag_values = mixture[1], flags.FlagValues()
    monkeypatch.setattr(command, "start_engine", lambda options: llm.engine)
    monkeypatch.setattr(llm.engine, "close", llm.engine.reset)
    command.define_flags(flag_values)
    arguments = ["--prompt=Hello", "--max_tokens=2", "--enable_return_routed_experts"]
    command.run(flag_values, parse([llm.engine.options.model, *arguments], flag_values))
    written = json.loads(capfd.readouterr().out)["outputs"][0]["routed_experts"]
    assert written == generate(llm, "Hello", greedy(2))[0].outputs[0].routed_experts.tolist()


def test_refusals_and_the_default(llm, tmp_path):
    assert generate(llm, "a", greedy(1))[0].outputs[0].routed_experts is None
    with pytest.raises(ValueError, match="needs a mixture of experts"):
        start(tmp_path, "llama")
    with pytest.raises(ValueError, match="turn enable_prefix_caching off"):
        start(tmp_path, "mixtral", config={"sliding_window": 8})


@pytest.mark.slow
def test_a_window_in_every_layer_works_without_the_prefix_cache(tmp_path):
    model, llm = start(tmp_path, "mixtral", config={"sliding_window": 8}, enable_prefix_caching=False)
    output = generate(llm, prompt(0, 30), greedy(9))[0]
    np.testing.assert_array_equal(
        output.outputs[0].routed_experts, dense_experts(model, output, *output.outputs)
    )
