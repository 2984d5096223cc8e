"""The life of an API server: answer at once, serve once the engine is warm, and end with its parent."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import uvicorn
import uvloop

from pagejax.runtime.server.app import App
from pagejax.runtime.server.gate import guarded_app
from pagejax.runtime.server.options import ServerOptions
from pagejax.runtime.server.processes import link
from pagejax.runtime.server.processes.collector import defer_full_collections
from pagejax.runtime.server.processes.loop_client import LoopClient
from pagejax.runtime.server.processes.shared import SharedProxy
from pagejax.runtime.server.served_model import ServedModel
from pagejax.runtime.text.front import Front

_logger = logging.getLogger(__name__)

_PUBLISH_SECONDS = 1.0


def main(listener: int, messages: int, calls: int) -> NoReturn:
    """Takes the descriptors that `supervisor` passes."""
    for number in (signal.SIGINT, signal.SIGTERM):  # systemd signals every process, and we are yet to drain
        signal.signal(number, signal.SIG_IGN)
    sys.setswitchinterval(0.0005)  # so that a thread which renders a long chat stalls no stream
    is_serving = threading.Event()
    threading.Thread(target=_end_with_parent, args=(is_serving,), daemon=True).start()
    shared = SharedProxy(link.Remote(Connection(calls)))
    os._exit(uvloop.run(_serve(socket.socket(fileno=listener), Connection(messages), shared, is_serving)))


def _end_with_parent(is_serving: threading.Event) -> NoReturn:
    os.read(0, 1)
    time.sleep(link.FAREWELL_SECONDS * is_serving.is_set())
    os._exit(0)


class _Http(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    def drain(self) -> None:
        self.should_exit = True


async def _serve(
    listener: socket.socket, messages: Connection, shared: SharedProxy, is_serving: threading.Event
) -> int:
    options, index = await _receive(messages)
    app = App(options, shared)
    http = _Http(_config(app, options))
    serving = asyncio.create_task(http.serve([listener]))
    front = await asyncio.to_thread(Front, await _receive(messages))
    model = ServedModel(front, options)
    await asyncio.to_thread(front.intake.warm_up)
    if index == 0:
        model.log_formats()
    client = LoopClient(messages, front.outputs, await _receive(messages), http.drain)
    defer_full_collections()
    metrics = app.attach(client, model)
    await asyncio.to_thread(shared.exchange, metrics.tally())
    is_serving.set()
    messages.send(link.Ready())
    interval = _PUBLISH_SECONDS if options.api_server_count > 1 else None
    while not (await asyncio.wait([serving], timeout=interval))[0]:
        with contextlib.suppress(RuntimeError):  # the client hears of a lost process too
            await asyncio.to_thread(shared.exchange, metrics.tally())
    serving.result()
    if client.is_lost:
        _logger.error("The step loop's process has ended. Ending this API server.")
    return int(client.is_lost)


async def _receive(messages: Connection) -> Any:
    """Before it serves. If the first process gives up by then, that one says why."""
    with contextlib.suppress(*link.LOST):
        if not isinstance(message := await asyncio.to_thread(messages.recv), link.Stopped):
            return message
    os._exit(0)


def _config(app: App, options: ServerOptions) -> uvicorn.Config:
    return uvicorn.Config(
        guarded_app(app, options),
        interface="asgi3",
        http="h11",  # httptools has no limit on headers, and drops the body behind Java's `Upgrade: h2c`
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
