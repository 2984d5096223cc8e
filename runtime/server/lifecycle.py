"""The life of the server process: answer at once, load, serve, and drain on a signal."""

from __future__ import annotations

import gc
import logging
import socket
import ssl
import sys
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import prometheus_client
import uvicorn

from pagejax.runtime.async_llm import AsyncLLM
from pagejax.runtime.server.app import App
from pagejax.runtime.server.gate import guarded_app
from pagejax.runtime.server.metrics import load_line
from pagejax.runtime.server.options import ServerOptions
from pagejax.runtime.server.served_model import ServedModel

if TYPE_CHECKING:  # no module here may import JAX: `start_engine` has to configure it first
    from pagejax.runtime.engine.engine import Engine

_logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_FAREWELL_SECONDS = 2  # for the last error events to reach their clients
_CLOSING_SECONDS = 5  # for the step under way and the farewell, before the process ends regardless


def serve(
    listener: socket.socket,
    start_engine: Callable[[], Engine],
    options: ServerOptions,
    defer_signals: Callable[[float, float], Callable[[], int]],
) -> None:
    """Serves on `listener` until SIGTERM or SIGINT. It takes over the process: call it on the main thread.

    While the model loads, a signal just ends the process. `defer_signals` takes the seconds that it may then
    live on after a first and a second signal, and returns a function that counts the signals.
    """
    # The engine's thread shares the GIL with the event loop, and by default waits 5 ms for each turn.
    sys.setswitchinterval(0.0005)
    prometheus_client.disable_created_metrics()
    app = App(options)
    config = uvicorn.Config(
        guarded_app(app, options),
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="warning",
        access_log=False,
        ssl_keyfile=options.ssl_keyfile,
        ssl_certfile=options.ssl_certfile,
        ssl_ca_certs=options.ssl_ca_certs,
        ssl_cert_reqs=options.ssl_cert_reqs,
        timeout_keep_alive=75,  # longer than clients keep an idle connection: they never reuse a closed one
    )
    try:
        config.load()
    except ssl.SSLError as error:
        raise ValueError(f"The --ssl flags need a certificate and its key, in PEM format: {error}") from None
    server = uvicorn.Server(config)
    # Off the main thread, uvicorn leaves the signals to us, and answers /health while the model loads.
    http = threading.Thread(target=server.run, args=([listener],), name="pagejax-http", daemon=True)
    url = _url(listener, "https" if config.is_ssl else "http")
    http.start()
    _logger.info("Listening on %s. Loading the model.", url)
    try:
        engine = start_engine()
        try:
            model = ServedModel(engine, options)  # to refuse its defaults before the minutes of compiling
        except ValueError:
            engine.close()  # which ends the other processes
            raise
        model.log_formats()
        engine.warm_up(show_progress=sys.stderr.isatty())
        with AsyncLLM(engine, max_waiting_requests=options.max_waiting_requests) as llm:
            gc.freeze()  # or each full collection walks all of JAX and pauses every stream
            num_signals = defer_signals(options.shutdown_timeout_seconds + _CLOSING_SECONDS, _CLOSING_SECONDS)
            app.attach(llm, model)
            _logger.info("Serving %s on %s", options.model_names[0], url)
            _log_load(
                llm, options.log_interval_seconds, until=lambda: num_signals() > 0 or not http.is_alive()
            )

            _logger.info("Finishing the open requests. A second signal ends them now.")
            server.should_exit = True
            end = time.monotonic() + options.shutdown_timeout_seconds
            while http.is_alive() and num_signals() < 2 and time.monotonic() < end:
                http.join(_POLL_SECONDS)
    finally:
        server.should_exit = True
        http.join(_FAREWELL_SECONDS)
        server.force_exit = True
        http.join(_FAREWELL_SECONDS)


def _log_load(llm: AsyncLLM, interval: float, until: Callable[[], bool]) -> None:
    before, since = llm.stats, time.monotonic()
    while not until():
        time.sleep(_POLL_SECONDS)
        if interval and (seconds := time.monotonic() - since) >= interval:
            if (after := llm.stats).num_steps != before.num_steps:
                _logger.info("%s", load_line(before, after, seconds))
            before, since = after, since + seconds


def _url(listener: socket.socket, scheme: str) -> str:
    host, port = listener.getsockname()[:2]
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
