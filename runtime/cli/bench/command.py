"""Loads an OpenAI-compatible server, and reports throughput and latency per priority.

pagejax bench --num_prompts=200 --request_rate=4 --priority_mix=0:1,5:9 --output_json=result.json
"""

import asyncio
import contextlib
import functools
import json
import math
import os
import urllib.parse
from typing import Any

from absl import flags

from pagejax.runtime.cli.arguments import quoted
from pagejax.runtime.cli.bench.workload import make_workload
from pagejax.runtime.cli.files import check_outputs, unique_keys, write_file
from pagejax.runtime.server.environment import API_KEY_VARIABLES, api_key
from pagejax.scheduler.simulation.workload import Lengths, parse_priority_mix

_LENGTHS = "N, uniform LOW:HIGH, or log-normal LOW:MEDIAN:HIGH."
_RECORDED_FLAGS = (
    *("base_url", "model", "endpoint", "num_prompts", "request_rate", "max_concurrency", "seed"),
    *("input_len", "output_len", "shared_prefix_len", "priority_mix", "words", "ignore_eos", "extra_body"),
)


def define_flags(flag_values: flags.FlagValues) -> None:
    string = functools.partial(flags.DEFINE_string, flag_values=flag_values)
    integer = functools.partial(flags.DEFINE_integer, flag_values=flag_values)
    number = functools.partial(flags.DEFINE_float, flag_values=flag_values)
    boolean = functools.partial(flags.DEFINE_bool, flag_values=flag_values)
    string("base_url", "http://127.0.0.1:8000", "The server.")
    string("model", None, "Default: the first that the server lists.")
    string("api_key", None, f"Sent to --base_url. Default: ${', or else $'.join(API_KEY_VARIABLES)}.")
    flags.DEFINE_enum("endpoint", "completions", ["completions", "chat"], "The API.", flag_values=flag_values)
    integer("num_prompts", 100, "How many requests to send.", lower_bound=1)
    number("request_rate", None, "Poisson arrivals per second. Default: all at once.", lower_bound=1e-6)
    integer("max_concurrency", None, "The most open requests. Default: no limit.", lower_bound=1)
    string("input_len", "128", f"Prompt tokens after the shared prefix: {_LENGTHS}")
    string("output_len", "64", f"Tokens to generate: {_LENGTHS}")
    integer("shared_prefix_len", 0, "Tokens that all prompts start with.", lower_bound=0)
    flags.DEFINE_list("priority_mix", "0:1", "PRIORITY:WEIGHT pairs.", flag_values=flag_values)
    boolean("words", False, "Send prompts as words, for a server that takes no token ids. Chat always does.")
    boolean("ignore_eos", True, "Send ignore_eos, so that outputs reach their length.")
    string("extra_body", "{}", 'A JSON object of fields for each request, such as {"temperature": 0}.')
    integer("seed", 0, "Seeds the prompts and arrivals. The same seed again can hit the prefix cache.")
    number("timeout_seconds", 600, "A request that takes longer has failed.", lower_bound=1e-3)
    string("output_json", None, "Also write the report to this file.")


def run(flag_values: flags.FlagValues, args: list[str]) -> None:
    # Imported late, so that --help need not wait for aiohttp and NumPy.
    from pagejax.runtime.cli.bench.client import Target, run_load
    from pagejax.runtime.cli.bench.report import format_table, summarize

    if args:
        stray = quoted(args[0], flag_values)
        raise ValueError(f"bench takes only flags, got {stray}. Name the server with --base_url.")
    variables = {name: value for name, value in os.environ.items() if value}  # a client may do without a key
    target = Target(
        base_url=_base_url(flag_values.base_url),
        model=flag_values.model,
        chat=flag_values.endpoint == "chat",
        api_key=api_key(flag_values.api_key or None, variables),
        timeout_seconds=flag_values.timeout_seconds,
        extra_body=({"ignore_eos": True} if flag_values.ignore_eos else {}) | _object(flag_values.extra_body),
    )
    requests = make_workload(
        num_prompts=flag_values.num_prompts,
        input_len=Lengths.parse("input_len", flag_values.input_len),
        output_len=Lengths.parse("output_len", flag_values.output_len),
        request_rate=flag_values.request_rate or math.inf,
        priority_mix=parse_priority_mix(flag_values.priority_mix),
        shared_prefix_len=flag_values.shared_prefix_len,
        words=flag_values.words or target.chat,
        seed=flag_values.seed,
    )
    check_outputs(flag_values, {"--output_json": flag_values.output_json}, {})

    summary = summarize(asyncio.run(run_load(target, requests, flag_values.max_concurrency)))
    print(format_table(summary))
    if flag_values.output_json:
        settings = {name: flag_values[name].value for name in _RECORDED_FLAGS}
        settings["request_rate"] = None if settings["request_rate"] == math.inf else settings["request_rate"]
        report = json.dumps({"settings": settings, **summary}, indent=2) + "\n"
        write_file(flag_values.output_json, report.encode())
    if not summary["all"]["completed"]:
        raise OSError("Every request failed.")


def _base_url(url: str) -> str:
    parts = urllib.parse.urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError(f"--base_url must look like http://127.0.0.1:8000, got {url!r}.")
    return url.rstrip("/").removesuffix("/v1")


def _object(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(value := json.loads(text, object_pairs_hook=unique_keys), dict):
            return value
    raise ValueError(f"--extra_body must be a JSON object with each key once, got {text!r}.")
