"""The life of the first process: start the API servers, load, step, and drain on a signal."""

from __future__ import annotations

import contextlib
import logging
import os
import socket
import ssl
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from multiprocessing import Pipe
from typing import TYPE_CHECKING

from pagejax.runtime.server.metrics import load_line
from pagejax.runtime.server.options import ServerOptions, sampling_defaults
from pagejax.runtime.server.processes import link
from pagejax.runtime.server.processes.collector import defer_full_collections
from pagejax.runtime.server.processes.loop_service import LoopService, Peer
from pagejax.runtime.server.processes.shared import Shared

if TYPE_CHECKING:
    from pagejax.runtime.engine.engine import Engine

_logger = logging.getLogger(__name__)

_CLOSING_SECONDS = 5  # for the step under way and the farewell, before the process ends regardless


def serve(
    listener: socket.socket,
    start_engine: Callable[[], Engine],
    options: ServerOptions,
    defer_signals: Callable[[float, float], Callable[[], int]],
    api_command: Sequence[str],
) -> None:
    """Serves on `listener` until SIGTERM or SIGINT. It takes over the process: call it on the main thread.

    While the model loads, a signal just ends the process. `defer_signals` takes the seconds that it may then
    live on after a first and a second signal, and returns a function that counts the signals.
    `api_command` runs `api_server.main`.
    """
    sys.setswitchinterval(0.0005)  # or a request that arrives during a step waits 5 ms to be read
    _check_certificate(options)
    host, port = listener.getsockname()[:2]
    url = f"http{'s' * bool(options.ssl_certfile)}://{f'[{host}]' if ':' in host else host}:{port}"
    service, shared = LoopService(options.max_waiting_requests), Shared(options.max_stored_response_bytes)
    children = [_Child(api_command, listener, service, shared) for _ in range(options.api_server_count)]
    listener.close()  # the port is theirs, and closes when they close it
    try:
        for index, child in enumerate(children):
            child.peer.send((options, index))
        _logger.info("Listening on %s. Loading the model.", url)
        with contextlib.closing(start_engine()) as engine:  # closing ends a cluster's other processes
            sampling_defaults(engine.front.facts, options)  # to refuse them before the minutes of compiling
            for adapter in options.lora_modules:
                engine.add_lora(adapter)
            service.tell_all(engine.front.facts)
            engine.warm_up(show_progress=sys.stderr.isatty())
            defer_full_collections()
            service.start(engine)
            for child in children:
                child.is_ready.wait()
            num_signals = defer_signals(options.shutdown_timeout_seconds + _CLOSING_SECONDS, _CLOSING_SECONDS)
            _logger.info("Serving %s on %s", options.model_names[0], url)
            _run(service, options.log_interval_seconds, until=lambda: num_signals() > 0)

            _logger.info("Finishing the open requests. A second signal ends them now.")
            _dismiss(children, link.Drain())
            end = time.monotonic() + options.shutdown_timeout_seconds
            while num_signals() < 2 and time.monotonic() < end and any(c.is_running for c in children):
                service.advance()
    finally:
        _dismiss(children, link.Stopped("The engine has been shut down.", is_last=True))
        for child in children:
            child.join()


class _Child:
    """An API server. It ends by itself when this process does, which closes its standard input."""

    def __init__(
        self, command: Sequence[str], listener: socket.socket, service: LoopService, shared: Shared
    ) -> None:
        (messages, their_messages), (calls, their_calls) = Pipe(), Pipe()
        with their_messages, their_calls:
            passed = [listener.fileno(), their_messages.fileno(), their_calls.fileno()]
            # In a session of its own, a terminal's Ctrl-C reaches it only as our order to drain.
            self._process = subprocess.Popen(
                [*command, *map(str, passed)], stdin=subprocess.PIPE, pass_fds=passed, start_new_session=True
            )
        self.peer, self._service = Peer(messages), service
        service.peers.append(self.peer)
        self.is_ready, self.may_end = threading.Event(), False
        threading.Thread(target=self._listen, name="pagejax-requests", daemon=True).start()
        threading.Thread(target=link.answer_calls, args=(calls, shared), daemon=True).start()

    @property
    def is_running(self) -> bool:
        return self._process.returncode is None

    def join(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(link.FAREWELL_SECONDS + 1)
        self._process.kill()

    def _listen(self) -> None:
        with contextlib.suppress(*link.LOST):
            self.peer.connection.recv()
            self.is_ready.set()
            while True:
                self._service.post(self.peer, self.peer.connection.recv())
        status = self._process.wait()
        if status or not self.may_end:
            cause = f"signal {-status}" if status < 0 else f"status {status}"
            _logger.error("The API server %d ended with %s. Ending this process.", self._process.pid, cause)
            os._exit(1)  # the main thread may be deep in a step or a compile


def _dismiss(children: Iterable[_Child], order: link.Drain | link.Stopped) -> None:
    for child in children:
        child.may_end = True
        child.peer.send(order)


def _run(service: LoopService, log_interval: float, until: Callable[[], bool]) -> None:
    before, since = service.stats, time.monotonic()
    while not until():
        service.advance()
        if log_interval and (seconds := time.monotonic() - since) >= log_interval:
            if (after := service.stats).num_steps != before.num_steps:
                _logger.info("%s", load_line(before, after, seconds))
            before, since = after, since + seconds


def _check_certificate(options: ServerOptions) -> None:
    if options.ssl_certfile:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(options.ssl_certfile, options.ssl_keyfile, password="")
            if options.ssl_ca_certs:
                context.load_verify_locations(options.ssl_ca_certs)
        except ssl.SSLError as error:
            message = f"The --ssl flags need a certificate and its unencrypted key, in PEM format: {error}"
            raise ValueError(message) from None
