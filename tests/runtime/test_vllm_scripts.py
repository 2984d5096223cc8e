"""What scripts that were written for vLLM ask of the library."""

import argparse
import asyncio
import dataclasses
import shutil

import fsspec
import pytest
from fsspec.implementations.dirfs import DirFileSystem

from pagejax import LLM, AsyncLLM, EngineArgs, InvalidRequestError, RequestOutputKind, SamplingParams
from pagejax.models import open_model
from pagejax.runtime.values.options import EngineOptions
from tests.support.engines import SMALL
from tests.support.servers import change_json


def test_engine_args_go_through_argparse_unchanged():
    parser = EngineArgs.add_cli_args(argparse.ArgumentParser())
    parser.set_defaults(model="m")
    assert EngineOptions.from_keywords(**vars(parser.parse_args([]))) == EngineOptions(model="m")
    words = ["--max-model-len", "1k", "--block-size", "8", "--no-enable-prefix-caching", "--enforce-eager"]
    keywords = dataclasses.asdict(EngineArgs.from_cli_args(parser.parse_args(words)))
    expected = EngineOptions(model="m", max_model_len=1000, page_size=8, enable_prefix_caching=False)
    assert EngineOptions.from_keywords(**keywords) == expected
    with pytest.raises(TypeError, match="text only"):
        LLM("m", limit_mm_per_prompt={})


def test_an_assignment_is_checked_and_reaches_no_open_request(llm):
    params = llm.get_default_sampling_params()
    params.max_tokens, params.ignore_eos = 3, True
    llm.engine.add_request("a", "Hi", params)
    params.max_tokens = 1
    while llm.engine.has_unfinished_requests():
        outputs = llm.engine.step()
    assert len(outputs[0].outputs[0].token_ids) == 3
    with pytest.raises(InvalidRequestError, match="top_p"):
        params.top_p = 2
    with pytest.raises(AttributeError, match="temprature"):
        params.temprature = 1
    params.min_tokens = 2
    with pytest.raises(InvalidRequestError, match="exceeds max_tokens"):
        llm.generate("Hi", params)


def test_the_tokenizer_is_transformers_too_and_its_calls_change_no_prompt(llm):
    tokenizer, messages = llm.get_tokenizer(), [{"role": "user", "content": "Hello"}]
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert len(tokenizer(text, truncation=True, max_length=2).input_ids) == 2
    [output] = llm.chat(messages, SamplingParams(max_tokens=1), use_tqdm=False)
    assert (output.prompt, output.prompt_token_ids) == (text, tokenizer.encode(text))
    assert len(output.prompt_token_ids) > 2 and tokenizer.eos_token == "<|im_end|>"


def test_deltas_add_up_to_the_final_output(folder):
    llm = AsyncLLM.from_engine_args(EngineArgs(model=folder, enforce_eager=True, num_pages=128, **SMALL))

    async def collect(kind):
        params = SamplingParams(n=2, seed=1, max_tokens=12, logprobs=0, output_kind=kind)
        return [sample async for output in llm.generate("Hi", params) for sample in output.outputs]

    whole, deltas = (asyncio.run(collect(RequestOutputKind[name])) for name in ("FINAL_ONLY", "DELTA"))
    llm.shutdown()
    assert len(whole) == 2
    for sample in whole:
        own = [each for each in deltas if each.index == sample.index]
        assert "".join(each.text for each in own) == sample.text
        assert [token for each in own for token in each.token_ids] == sample.token_ids
        assert sum(len(each.logprobs) for each in own) == len(sample.token_ids)


@pytest.mark.slow
def test_max_logprobs_can_be_the_whole_vocabulary(folder, llm):
    params = SamplingParams(max_tokens=1, logprobs=512)
    with pytest.raises(InvalidRequestError, match="at most 20, the engine's max_logprobs"):
        llm.generate("Hi", params)
    with LLM(folder, max_logprobs=-1, num_pages=128, **SMALL) as wide:
        [row] = wide.generate("Hi", params, use_tqdm=False)[0].outputs[0].logprobs
    assert sum(2.718281828**each.logprob for each in row.values()) == pytest.approx(1, abs=1e-4)


def test_overrides_replace_the_configs_fields(folder):
    assert open_model(folder, overrides={"max_position_embeddings": 77}).shape.max_model_len == 77
    with pytest.raises(ValueError, match="revision is for a model on the hub"):
        open_model(folder, revision="main")


def test_a_model_in_a_bucket_is_copied_once_and_again_when_it_changes(folder, tmp_path, monkeypatch):
    shutil.copytree(folder, tmp_path / "bucket" / "tiny")
    storage = DirFileSystem(tmp_path, fsspec.filesystem("file"))  # in place of the network
    monkeypatch.setattr(fsspec, "url_to_fs", lambda url: (storage, url.removeprefix("gs://")))

    def opened(url="gs://bucket/tiny/", **keywords):
        return open_model(url, download_dir=tmp_path / "cache", **keywords)

    copy = opened(weights=False).folder
    assert copy.is_relative_to(tmp_path / "cache") and not (copy / "model.safetensors").exists()
    assert opened().folder == copy and (copy / "model.safetensors").exists()
    change_json(tmp_path / "bucket" / "tiny" / "config.json", max_position_embeddings=77)
    assert opened().shape.max_model_len == 77
    with pytest.raises(ValueError, match="gs://bucket/other is no folder"):
        opened("gs://bucket/other")
