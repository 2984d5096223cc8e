"""The responses that `previous_response_id` can name, in memory of a bounded size."""

import collections
import threading
from typing import NamedTuple, NoReturn

from pagejax.runtime.server.errors import ApiError

_ENTRY_BYTES = 400  # what Python adds


class Stored(NamedTuple):
    """As JSON, whose size is known. Each has its whole conversation, so none needs an older one."""

    response: bytes
    turns: bytes

    @property
    def size(self) -> int:
        return len(self.response) + len(self.turns) + _ENTRY_BYTES


class ResponseStore:
    """Drops what was used longest ago. Any thread may use it."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes, self._num_bytes = max_bytes, 0
        self._entries: collections.OrderedDict[str, Stored] = collections.OrderedDict()
        self._lock = threading.RLock()

    def put(self, name: str, entry: Stored) -> bool:
        """False for one that is larger than the store."""
        if entry.size > self._max_bytes:
            return False
        with self._lock:
            self._entries[name] = entry
            self._num_bytes += entry.size
            while self._num_bytes > self._max_bytes:
                self.delete(next(iter(self._entries)))
        return True

    def get(self, name: str) -> Stored | None:
        with self._lock:
            if name in self._entries:
                self._entries.move_to_end(name)
            return self._entries.get(name)

    def delete(self, name: str) -> bool:
        with self._lock:
            if entry := self._entries.pop(name, None):
                self._num_bytes -= entry.size
            return entry is not None


def not_found(name: str, field: str) -> NoReturn:
    raise ApiError(
        404,
        f"The response {name!r:.80} is not found. It was not stored, or the server has restarted "
        "or dropped it to stay within --max_stored_response_bytes. Send the whole conversation.",
        field,
    )
