"""Serves a model over HTTP, in OpenAI's and Anthropic's protocols. It takes vLLM's command lines.

pagejax serve HuggingFaceTB/SmolLM2-135M-Instruct --port=8000
"""

import os
import socket
import sys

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
from pagejax.runtime.cli.server_flags import define_server_flags, server_options
from pagejax.runtime.server.environment import guarded


def define_flags(flag_values: flags.FlagValues) -> None:
    define_engine_flags(flag_values)
    define_server_flags(flag_values)


def run(flag_values: flags.FlagValues, args: list[str]) -> None:
    options = engine_options(flag_values, args)
    own = guarded(server_options(flag_values, options), os.environ, is_multi_process=options.is_multi_process)
    if is_follower(options):
        start_engine(options)  # a follower serves no HTTP, and never returns from this
    check_outputs(flag_values, {"--trace_file": options.trace_file}, model_folders(options))
    with _listen(flag_values.host, flag_values.port) as listener:
        from pagejax.runtime.server.processes.supervisor import serve  # late, so that --help need not wait
        from pagejax.runtime.server.tenants import check_weighted

        check_weighted(options.tenant_weights or (), own.api_keys)
        # -P, so that no file in the working directory stands in for a module.
        command = [sys.executable, "-P", "-m", "pagejax.runtime.cli.api_server"]
        serve(listener, lambda: start_engine(options), own, signals.defer, command)


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address[:2], family=family, backlog=2048)
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0]
        raise OSError(f"Cannot listen on {host}:{port}: {reason}. Choose another --port or --host.") from None
    # asyncio turns Nagle's algorithm off only where the socket names its protocol, as getaddrinfo does.
    return socket.socket(family, kind, protocol, listener.detach())
