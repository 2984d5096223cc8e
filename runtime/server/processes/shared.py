"""What all API servers must see alike. It lives in the step loop's process."""

import os
from typing import Any

from pagejax.runtime.async_llm import EngineStoppedError
from pagejax.runtime.server.metrics import Tally
from pagejax.runtime.server.processes.link import LOST, Remote
from pagejax.runtime.server.responses.store import ResponseStore, Stored


class Shared(ResponseStore):
    def __init__(self, max_bytes: int) -> None:
        super().__init__(max_bytes)
        self._tallies: dict[int, Tally] = {os.getpid(): {}}

    def exchange(self, process_id: int, tally: Tally) -> dict[int, Tally]:
        self._tallies[process_id] = tally
        return self._tallies.copy()


class SharedProxy:
    def __init__(self, remote: Remote) -> None:
        self._remote = remote

    def put(self, name: str, entry: Stored) -> bool:
        return bool(self._call("put", name, entry))

    def get(self, name: str) -> Stored | None:
        entry: Stored | None = self._call("get", name)
        return entry

    def delete(self, name: str) -> bool:
        return bool(self._call("delete", name))

    def exchange(self, tally: Tally) -> dict[int, Tally]:
        """Hands in this process's counts. Returns the latest of each process, by its id."""
        return dict(self._call("exchange", os.getpid(), tally))

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            return self._remote.call(method, *arguments)
        except LOST:
            raise EngineStoppedError("The step loop's process has ended.") from None
