"""Serves a model over an OpenAI-compatible HTTP API.

pagejax serve HuggingFaceTB/SmolLM2-135M-Instruct --port=8000
"""

import os
import socket

from absl import flags

from pagejax.runtime.cli import signals
from pagejax.runtime.cli.engine_flags import (
    define_engine_flags,
    engine_options,
    is_follower,
    model_folders,
    start_engine,
)
from pagejax.runtime.cli.files import check_outputs
from pagejax.runtime.server.environment import API_KEY_VARIABLES, guarded
from pagejax.runtime.server.options import ServerOptions
from pagejax.runtime.text.tool_calls import TOOL_FORMATS


def define_flags(flag_values: flags.FlagValues) -> None:
    define_engine_flags(flag_values)
    flags.DEFINE_string("host", "127.0.0.1", "The address to listen on.", flag_values=flag_values)
    flags.DEFINE_integer("port", 8000, "0 picks a free one.", 0, 65535, flag_values=flag_values)
    flags.DEFINE_list(
        "served_model_name", [], "The model's names in the API. Default: --model.", flag_values=flag_values
    )
    flags.DEFINE_string(
        "api_key",
        None,
        f"Guards all but /health and /metrics. Default: ${', or else $'.join(API_KEY_VARIABLES)}.",
        flag_values=flag_values,
    )
    flags.DEFINE_enum(
        "tool_call_parser",
        ServerOptions.tool_call_parser,
        ["auto", *TOOL_FORMATS],
        "The format of the model's tool calls. auto reads it from the chat template.",
        flag_values=flag_values,
    )
    flags.DEFINE_enum(
        "generation_config",
        ServerOptions.generation_config,
        ["auto", "vllm"],
        "auto takes the sampling defaults from the model's generation_config.json. vllm takes none of them.",
        flag_values=flag_values,
    )
    for name, text in (
        ("max_waiting_requests", "Sequences that may wait to start. The least urgent beyond get a 429."),
        ("max_request_bytes", "The largest request body."),
    ):
        flags.DEFINE_integer(name, getattr(ServerOptions, name), text, 1, flag_values=flag_values)
    for name, text in (
        ("log_interval_seconds", "Between two log lines of throughput and load. 0 is off."),
        ("shutdown_timeout_seconds", "How long open requests may run on after SIGTERM."),
    ):
        flags.DEFINE_float(name, getattr(ServerOptions, name), text, 0, flag_values=flag_values)


def run(flag_values: flags.FlagValues, args: list[str]) -> None:
    options = engine_options(flag_values, args)
    server_options = ServerOptions(
        model_names=tuple(flag_values.served_model_name) or (options.model,),
        api_key=flag_values.api_key,
        max_waiting_requests=flag_values.max_waiting_requests,
        max_request_bytes=flag_values.max_request_bytes,
        generation_config=flag_values.generation_config,
        tool_call_parser=flag_values.tool_call_parser,
        log_interval_seconds=flag_values.log_interval_seconds,
        shutdown_timeout_seconds=flag_values.shutdown_timeout_seconds,
    )
    server_options = guarded(server_options, os.environ, is_multi_process=options.is_multi_process)
    if is_follower(options):
        start_engine(options)  # a follower serves no HTTP, and never returns from this
    check_outputs(flag_values, {"--trace_file": options.trace_file}, model_folders(options))
    with _listen(flag_values.host, flag_values.port) as listener:
        from pagejax.runtime.server.lifecycle import serve  # late, so that --help need not wait for FastAPI

        serve(listener, lambda: start_engine(options), server_options, signals.defer)


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address[:2], family=family, backlog=2048)
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0]
        raise OSError(f"Cannot listen on {host}:{port}: {reason}. Choose another --port or --host.") from None
    # asyncio turns Nagle's algorithm off only where the socket names its protocol, as getaddrinfo does.
    return socket.socket(family, kind, protocol, listener.detach())
