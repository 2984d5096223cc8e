"""A `pagejax serve` process on loopback, for the server's benchmarks and tests."""

import http.client
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

from prometheus_client.parser import text_string_to_metric_families

import pagejax
from pagejax.runtime.server.environment import API_KEY_VARIABLES

T = TypeVar("T")


def wait_for(condition: Callable[[], T | None], seconds: float = 60, interval: float = 0.02) -> T:
    end = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > end:
            raise TimeoutError(f"Still waiting after {seconds} s.")
        time.sleep(interval)
    return value


def child_environment(**variables: str) -> dict[str, str]:
    """Lets a child import this very pagejax, installed or not."""
    paths = [str(Path(pagejax.__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {name: value for name, value in os.environ.items() if name not in API_KEY_VARIABLES}
    return {**environment, "PYTHONPATH": os.pathsep.join(paths), **variables}


class ServerProcess:
    """Starts at once, on a free port. Entering its `with` block waits until it is ready."""

    def __init__(
        self, *args: str, entry: Sequence[str] = ("-m", "pagejax"), env: Mapping[str, str] | None = None
    ) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self._log_path = Path(self._folder.name) / "server.log"
        with self._log_path.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, *entry, "serve", "--port=0", *args],
                stdout=log,
                stderr=log,
                env=child_environment(**env or {}),
            )
        self.port = int(self._wait_for_line(r"Listening on https?://127\.0\.0\.1:(\d+)")[1])
        self.url = f"http://127.0.0.1:{self.port}"

    @property
    def log(self) -> str:
        return self._log_path.read_text(errors="replace")

    def children(self) -> list[int]:
        """The process ids of its API servers."""
        pid = self.process.pid
        return list(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))

    def __enter__(self) -> Self:
        self._wait_for_line("Serving .* on http")
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()
        self._folder.cleanup()

    def _wait_for_line(self, pattern: str) -> re.Match[str]:
        def search() -> re.Match[str] | None:
            if self.process.poll() is not None:
                raise RuntimeError(f"The server ended with status {self.process.returncode}:\n{self.log}")
            return re.search(pattern, self.log)

        try:
            return wait_for(search, seconds=900, interval=0.05)
        except BaseException:
            self.__exit__()
            raise

    def send(
        self, path: str, body: Any = None, headers: Mapping[str, str] | None = None
    ) -> http.client.HTTPConnection:
        """Sends a GET, or a POST if there is a body, and leaves the response unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers or {})
        return connection

    def metrics(self) -> Callable[..., float]:
        """One scrape, as a function from a name and some labels to the sum of the samples that have them."""
        connection = self.send("/metrics")
        families = text_string_to_metric_families(connection.getresponse().read().decode())
        samples = [sample for family in families for sample in family.samples]
        connection.close()

        def total(name: str, **labels: str) -> float:
            named = (s for s in samples if s.name in (name, f"pagejax:{name}"))
            return float(sum(s.value for s in named if labels.items() <= s.labels.items()))

        return total

    def wait_for_load(self, running: int = 0, waiting: int = 0) -> None:
        def reached() -> bool:
            metric = self.metrics()
            return (metric("num_requests_running"), metric("num_requests_waiting")) == (running, waiting)

        wait_for(reached, interval=0.05)
