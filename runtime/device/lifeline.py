"""Ends all processes when one of them fails.

JAX notices only a process that falls silent. One that raises goes on to JAX's farewell, where it waits five
minutes for the others, which wait for it in a collective.
"""

import atexit
import contextlib
import logging
import os
import sys
import threading
from typing import Any

import jax

_logger = logging.getLogger(__name__)

_KEY = "pagejax/failed"
_POLL_SECONDS = 1.0
_GRACE_SECONDS = 3.0  # for a process that has its own error to report, or was told to end


class Lifeline:
    """Listens for the others' failures in their shared key-value store, and tells them of this one's."""

    def __init__(self, store: Any, process_id: int) -> None:
        self._store, self._process_id = store, process_id
        self._is_leaving = threading.Event()
        self._listener = threading.Thread(target=self._listen, name="pagejax-lifeline", daemon=True)
        self._listener.start()
        atexit.register(self._leave)  # after JAX's farewell, so that it runs before that

    def report_failure(self, cause: str) -> None:
        """This process is about to exit with an error."""
        self._is_leaving.set()
        message = f"Process {self._process_id} failed: {cause[:1000]}"
        with contextlib.suppress(RuntimeError):  # without a coordinator, the others have ended already
            self._store.key_value_set(
                f"{_KEY}/{self._process_id}", message.encode(errors="replace").decode(), allow_overwrite=True
            )

    def _leave(self) -> None:
        error = getattr(sys, "last_value", None)  # that nothing caught
        if error and not hasattr(sys, "ps1"):
            self.report_failure(f"{type(error).__name__}: {error}")
        self._is_leaving.set()
        self._listener.join()

    def _listen(self) -> None:
        failures: list[tuple[str, str]] = []
        while not failures:
            if self._is_leaving.wait(_POLL_SECONDS):
                return
            with contextlib.suppress(RuntimeError):  # JAX deals with a lost coordinator
                failures = self._store.key_value_dir_get(_KEY)
        if self._is_leaving.wait(_GRACE_SECONDS):
            return
        _logger.error("%s Ending this process.", failures[0][1])
        try:
            jax.distributed.shutdown()  # which lets the failed process go
        finally:
            os._exit(1)  # the main thread may be deep in a collective
