"""Answers prompts given as flags or in a file.

pagejax generate HuggingFaceTB/SmolLM2-135M-Instruct --chat --prompt="What is JAX?"
pagejax generate MODEL --prompt_file=prompts.jsonl --output=answers.jsonl
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import logging
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from absl import flags

from pagejax.errors import check_text
from pagejax.runtime.cli import signals
from pagejax.runtime.cli.engine_flags import (
    define_engine_flags,
    engine_options,
    is_follower,
    model_folders,
    start_engine,
)
from pagejax.runtime.cli.files import append, check_outputs
from pagejax.runtime.cli.prompt_file import PLACEMENT_KEYS, SAMPLING_KEYS, PromptRecord, read_prompt_file
from pagejax.runtime.text.chat_settings import ChatSettings
from pagejax.runtime.values.lora_request import LoRARequest
from pagejax.runtime.values.options import EngineOptions
from pagejax.runtime.values.sampling_params import SamplingParams, StructuredOutputsParams

if TYPE_CHECKING:
    from pagejax.runtime.engine.engine import Engine
    from pagejax.runtime.text.answers.bound_chat import BoundChat
    from pagejax.runtime.values.messages import PreparedRequest
    from pagejax.runtime.values.outputs import RequestOutput

_logger = logging.getLogger(__name__)

# How long a signal waits for the step under way. Only between two steps can other processes be told to end.
_GRACE_SECONDS, _CLUSTER_GRACE_SECONDS = 0.5, 20.0

_SAMPLING_FLAGS: tuple[tuple[Any, str, Any, str], ...] = (
    (flags.DEFINE_integer, "max_tokens", 64, "New tokens per sample, at most."),
    (flags.DEFINE_integer, "min_tokens", 0, "New tokens per sample, at least."),
    (flags.DEFINE_integer, "n", 1, "Samples per prompt."),
    (flags.DEFINE_float, "temperature", 0.0, "0 is greedy. Another --seed gives other samples."),
    (flags.DEFINE_float, "top_p", 1.0, "Sample from the likeliest tokens with this total probability."),
    (flags.DEFINE_integer, "top_k", 0, "Sample from this many of the likeliest tokens. 0 is all."),
    (flags.DEFINE_float, "min_p", 0.0, "Drop tokens below this share of the best one's probability."),
    (flags.DEFINE_float, "repetition_penalty", 1.0, "Above 1 discourages tokens that were seen."),
    (flags.DEFINE_multi_string, "stop", None, "End a sample at this text"),
    (flags.DEFINE_bool, "ignore_eos", False, "Go on past the end-of-sequence token."),
    (flags.DEFINE_integer, "logprobs", None, "JSONL: logprobs of each token and this many alternatives."),
)


def define_flags(flag_values: flags.FlagValues) -> None:
    own: tuple[tuple[Any, str, Any, str], ...] = (
        (flags.DEFINE_multi_string, "prompt", None, "A prompt"),
        (flags.DEFINE_string, "prompt_file", None, "Lines of text, JSONL or a JSON array. - is stdin."),
        (flags.DEFINE_bool, "chat", False, "Send each text prompt as a user's turn in the chat template."),
        (flags.DEFINE_string, "lora_path", None, "A PEFT folder or hub id, for prompts that name none."),
        (flags.DEFINE_string, "output", None, "Write JSONL here. - is stdout, the default for a file."),
        (flags.DEFINE_bool, "overwrite", False, "Replace --output if it exists."),
    )
    for define, name, default, text in own + _SAMPLING_FLAGS:
        define(name, default, text, flag_values=flag_values)
    define_engine_flags(flag_values)


def run(flag_values: flags.FlagValues, args: list[str]) -> None:
    options = engine_options(flag_values, args)
    if is_follower(options):
        start_engine(options)
    records = [PromptRecord(f"--prompt {text[:20]!r}", {"prompt": text}) for text in flag_values.prompt or ()]
    if flag_values["prompt_file"].present > 1:
        _logger.warning("Of several --prompt_file, only the last is read: %s.", flag_values.prompt_file)
    if flag_values.prompt_file:
        records += read_prompt_file(flag_values.prompt_file)
    if not records:
        raise ValueError("There is nothing to answer. Give --prompt or --prompt_file.")
    defaults = SamplingParams(**{name: getattr(flag_values, name) for _, name, *_ in _SAMPLING_FLAGS})
    params = [_sampling_params(record, defaults) for record in records]
    for name in ("top_p", "top_k", "min_p"):
        if flag_values[name].present and not any(own.temperature for own in params):
            raise ValueError(f"--{name} has no effect on greedy output. Give a --temperature above 0.")
    adapters = _adapters(records, flag_values.lora_path, options)
    has_details = defaults.logprobs is not None or options.enable_return_routed_experts
    output = flag_values.output or ("-" if flag_values.prompt_file or has_details else None)
    _check_outputs(flag_values, options)

    with contextlib.closing(start_engine(options)) as engine:
        num_signals = signals.defer(_CLUSTER_GRACE_SECONDS if options.is_multi_process else _GRACE_SECONDS)
        prepared = [
            _prepare(engine, str(index), record, own, adapter, flag_values.chat)
            for index, (record, own, adapter) in enumerate(zip(records, params, adapters, strict=True))
        ]
        start = time.perf_counter() - engine.compile_seconds
        is_stream = output is None and len(prepared) == 1 == defaults.n
        errors: dict[int, object] = {}
        outputs = _outputs(
            engine, prepared, errors, num_signals, use_tqdm=sys.stderr.isatty() and not is_stream
        )
        if is_stream:
            _stream(outputs)
        else:
            _write_all((each for each in outputs if each.finished), records, output)
        if num_signals():
            return
        seconds = time.perf_counter() - start - engine.compile_seconds
        num_tokens = engine.stats().num_generated_tokens
        print(
            f"{num_tokens} tokens in {seconds:.1f} s: {num_tokens / seconds:.1f} tokens/s, "
            f"after {engine.compile_seconds:.1f} s of compiling",
            file=sys.stderr,
        )
    if errors:
        raise ValueError(f"{records[min(errors)].where}: {errors[min(errors)]}")


@contextlib.contextmanager
def _naming(record: PromptRecord) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError) as error:
        raise ValueError(f"{record.where}: {error}") from None


def _sampling_params(record: PromptRecord, defaults: SamplingParams) -> SamplingParams:
    own = {key: value for key, value in record.fields.items() if key in SAMPLING_KEYS}
    with _naming(record):
        if isinstance(own.get("logit_bias"), dict):  # JSON's keys are strings
            own["logit_bias"] = {_token_id(token): bias for token, bias in own["logit_bias"].items()}
        if isinstance(own.get("structured_outputs"), dict):
            own["structured_outputs"] = StructuredOutputsParams(**own["structured_outputs"])
        return dataclasses.replace(defaults, **own)


def _adapters(
    records: list[PromptRecord], default: str | None, options: EngineOptions
) -> list[LoRARequest | None]:
    """One for each record. An empty path is the base model."""
    by_path: dict[str, LoRARequest] = {}
    paths = []
    for record in records:
        with _naming(record):
            paths.append(path := check_text("lora_path", record.fields.get("lora_path", default or "")))
            if path and not options.enable_lora:
                raise ValueError("lora_path needs --enable_lora.")
            if path:
                by_path.setdefault(path, LoRARequest(path, len(by_path) + 1, path))
    if options.enable_lora and not by_path:
        raise ValueError("--enable_lora has no effect without --lora_path, or a record with a lora_path.")
    return [by_path.get(path) for path in paths]


def _token_id(key: str) -> int:
    try:
        return int(key)
    except ValueError:
        raise ValueError(f"the keys of logit_bias are token ids, got {key!r:.40}.") from None


def _check_outputs(flag_values: flags.FlagValues, options: EngineOptions) -> None:
    output = None if flag_values.output == "-" else flag_values.output
    inputs = {"the prompt file": flag_values.prompt_file, **model_folders(options)}
    if not output:
        inputs["the results in"] = "/dev/stdout"
    check_outputs(flag_values, {"--output": output, "--trace_file": options.trace_file}, inputs)
    if output and os.path.isfile(output) and os.path.getsize(output) and not flag_values.overwrite:
        raise ValueError(f"{output} exists. Choose another --output, or add --overwrite.")


def _prepare(
    engine: Engine,
    name: str,
    record: PromptRecord,
    params: SamplingParams,
    adapter: LoRARequest | None,
    chat: bool,
) -> tuple[PreparedRequest, BoundChat | None]:
    from pagejax.runtime.text.chat import Chat, ChatFormat  # late, so that --help need not wait for it

    fields = record.fields
    placement = {key: fields[key] for key in PLACEMENT_KEYS if key in fields} | {"lora_request": adapter}
    prompt: Any = {key: fields[key] for key in ("prompt", "prompt_token_ids") if key in fields}
    with _naming(record):
        if "messages" in fields or (chat and isinstance(fields.get("prompt"), str) and fields["prompt"]):
            if engine.tokenizer is None:
                raise ValueError("Chat needs a tokenizer, but --skip_tokenizer_init is set.")
            messages = fields.get("messages", [{"role": "user", "content": fields.get("prompt")}])
            settings = ChatSettings(reasoning_parser=engine.options.reasoning_parser)
            chat_format = ChatFormat(engine.tokenizer, engine.options.model, settings)
            bound = chat_format.prepare(Chat(messages=messages), engine.max_model_len).bind(params)
            return engine.prepare_request(name, bound.prompt, bound.params, **placement), bound
        return engine.prepare_request(name, prompt, params, **placement), None


def _outputs(
    engine: Engine,
    requests: list[tuple[PreparedRequest, BoundChat | None]],
    errors: dict[int, object],
    num_signals: Callable[[], int],
    use_tqdm: bool,
) -> Iterator[RequestOutput]:
    """Every step's outputs, up to the end or a signal. Notes the causes of failures in `errors`, by index."""
    from tqdm import tqdm

    for request, _ in requests:
        engine.submit(request)
    with tqdm(total=len(requests), desc="Generating", unit="prompt", disable=not use_tqdm) as progress:
        while engine.has_unfinished_requests() and not num_signals():
            for output in engine.step():
                if output.finished:
                    progress.set_postfix_str(f"{engine.stats().num_generated_tokens} tokens", refresh=False)
                    progress.update()
                    for sample in output.outputs:
                        if chat := requests[int(output.request_id)][1]:
                            chat.read_whole(sample)
                        if sample.finish_reason == "error":
                            errors.setdefault(int(output.request_id), sample.stop_reason)
                yield output


def _stream(outputs: Iterable[RequestOutput]) -> None:
    num_shown = 0
    for output in outputs:
        print(output.outputs[0].text[num_shown:], end="", flush=True)
        num_shown = len(output.outputs[0].text)
    print()


def _write_all(results: Iterable[RequestOutput], records: list[PromptRecord], output: str | None) -> None:
    """In the order in which the requests end."""
    from tqdm import tqdm

    if output is None:
        for result in results:
            texts = "\n".join(sample.text for sample in result.outputs)
            with signals.writing:
                tqdm.write(f"> {records[int(result.request_id)].fields['prompt']}\n{texts}\n")
        return
    with open(1 if output == "-" else output, "wb", buffering=0, closefd=output != "-") as file:
        for result in results:
            append(file, _json_line(result, records[int(result.request_id)]).encode())


def _json_line(result: RequestOutput, record: PromptRecord) -> str:
    line = {
        "index": int(result.request_id),
        **{key: value for key, value in record.fields.items() if key in ("id", "prompt", "messages")},
        "prompt_token_ids": result.prompt_token_ids,
        "prompt_logprobs": result.prompt_logprobs,
        "outputs": result.outputs,
    }
    return json.dumps(line, default=_plain) + "\n"


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else dataclasses.asdict(value)
