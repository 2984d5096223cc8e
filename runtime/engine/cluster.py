"""The binary on several hosts: process 0 schedules, and the others launch each step that it sends them."""

import atexit
import contextlib
import dataclasses
import enum
import itertools
import logging
import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import jax
import numpy as np
from jax.experimental import multihost_utils

from pagejax.runtime.device import processes
from pagejax.runtime.device.runner import Needs, PackedStep, Runner, StepResult
from pagejax.runtime.device.sampler import TokenTables
from pagejax.runtime.device.setup.blueprint import Blueprint
from pagejax.runtime.device.step_buffer import Bucket
from pagejax.runtime.engine.engine import Engine
from pagejax.runtime.values.options import EngineOptions

_logger = logging.getLogger(__name__)

_FIRST_FRAME, _NEXT_FRAME = 2**13, 2**18  # words; fixed, so that sending never compiles
_KEEP_ALIVE_SECONDS = 2.0
_LAST_WORDS_SECONDS = 2.0


class _Order(enum.IntEnum):
    WAIT = 0
    STEP = 1
    WARM_UP = 2
    CLOSE = 3


def lead_or_follow(options: EngineOptions) -> Engine:
    """Returns the engine on process 0. On the others it runs steps until the end, and exits."""
    processes.check_same_options(options)
    if jax.device_count() != options.data_parallel_size * options.tensor_parallel_size:
        raise ValueError(
            f"The {jax.process_count()} hosts have {jax.device_count()} devices, so "
            "data_parallel_size x tensor_parallel_size must equal that."
        )
    is_leader = jax.process_index() == 0
    own_options = options if is_leader else dataclasses.replace(options, trace_file=None)
    engine = Engine(own_options, make_runner=_Leader if is_leader else Runner)
    _broadcast([np.zeros(_FIRST_FRAME, np.int32)] if is_leader else None)  # compiles both frames
    if isinstance(engine.runner, _Leader):
        engine.runner.start()
        return engine
    _follow(engine.runner, jax.tree.leaves(engine.params), options.data_parallel_size)


class _Leader(Runner):
    """Announces each call before making it, so that all processes launch the same programs in one order."""

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        self._lock = threading.Lock()
        self._closed = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._keep_alive, name="pagejax-keep-alive", daemon=True).start()
        atexit.register(self.close)

    def launch(self, params: list[jax.Array], step: PackedStep) -> StepResult:
        with self._announced(_Order.STEP, _encode(step)):
            return super().launch(params, step)

    def warm_up(self, show_progress: bool) -> None:
        with self._announced(_Order.WARM_UP):
            super().warm_up(show_progress)

    def recover(self) -> None:
        """The hosts' states cannot be brought back in line, so a failed step ends the cluster."""
        if self.is_allocated:
            self._give_up("A step failed or was interrupted.")

    def close(self) -> None:
        with contextlib.suppress(RuntimeError), self._announced(_Order.CLOSE):
            self._closed.set()
        super().close()

    def _keep_alive(self) -> None:
        """Followers wait inside a collective, which may time out, and only sending reveals a lost one."""
        with contextlib.suppress(RuntimeError):
            while not self._closed.wait(_KEEP_ALIVE_SECONDS):
                with self._announced(_Order.WAIT):
                    pass

    @contextlib.contextmanager
    def _announced(self, order: _Order, parts: Sequence[np.ndarray] = ()) -> Iterator[None]:
        with self._lock:
            if self._closed.is_set():
                raise RuntimeError("The cluster has ended.")
            try:
                _broadcast([np.array([order], np.int32), *parts])
            except Exception as error:
                self._give_up(f"A host was lost: {str(error)[:300]}")
                raise RuntimeError("A host was lost.") from error
            yield

    def _give_up(self, reason: str) -> None:
        if not self._closed.is_set():
            self._closed.set()
            _logger.error("%s Ending this process.", reason)
            # Open requests get their errors first. A normal exit would wait for the lost host.
            threading.Thread(target=_exit_soon).start()


def _exit_soon() -> NoReturn:
    time.sleep(_LAST_WORDS_SECONDS)
    os._exit(1)


def _follow(runner: Runner, params: list[jax.Array], num_ranks: int) -> NoReturn:
    _logger.info("Process %d follows process 0.", jax.process_index())
    try:
        while True:
            (order,), *parts = _broadcast(None)
            if order == _Order.STEP:
                runner.launch(params, _decode(parts, num_ranks))
            elif order == _Order.WARM_UP:
                runner.warm_up(show_progress=False)
            elif order == _Order.CLOSE:
                sys.exit(0)
    except Exception as error:
        _logger.error("A step failed or a host was lost: %s Ending this process.", str(error)[:300])
        os._exit(1)


def _broadcast(parts: Sequence[np.ndarray] | None) -> list[np.ndarray]:
    """Process 0's int32 arrays, flattened. The message is its length, the parts' sizes and then the parts."""
    message = np.zeros(0, np.int32)
    if parts is not None:
        sizes = [part.size for part in parts]
        header = np.array([2 + len(sizes) + sum(sizes), len(sizes), *sizes], np.int32)
        message = np.concatenate([header, *map(np.ravel, parts)])

    def frame(start: int, size: int) -> np.ndarray:
        own = message[start : start + size]
        return np.asarray(multihost_utils.broadcast_one_to_all(np.pad(own, (0, size - len(own)))))

    first = frame(0, _FIRST_FRAME)
    words = np.concatenate(
        [first, *(frame(at, _NEXT_FRAME) for at in range(_FIRST_FRAME, first[0], _NEXT_FRAME))]
    )
    start = 2 + words[1]
    edges = itertools.accumulate(words[2:start], initial=start)
    return [words[begin:end] for begin, end in itertools.pairwise(edges)]


def _encode(step: PackedStep) -> list[np.ndarray]:
    parts: list[Any] = [[*step.bucket, step.needs], step.buffer, [] if step.allowed is None else step.allowed]
    parts += [*step.table_writes, *step.prompt_targets, *step.page_saves, *step.page_loads]
    for rank, slot, tables in step.slot_loads:
        parts += [[rank, slot], tables.marks, tables.bias.view(np.int32)]
    return [np.asarray(part, np.int32) for part in parts]


def _decode(parts: list[np.ndarray], num_ranks: int) -> PackedStep:
    header, buffer, allowed, *rest = parts
    *sizes, needs = header.tolist()
    bucket = Bucket._make(sizes)._replace(decode_only=bool(sizes[-1]))
    pairs = [part.reshape(-1, 2).tolist() for part in rest[: 4 * num_ranks]]
    loads = rest[4 * num_ranks :]
    return PackedStep(
        bucket,
        buffer,
        Needs(needs),
        allowed.reshape(num_ranks * bucket.num_rows, -1) if allowed.size else None,
        [
            (int(place[0]), int(place[1]), TokenTables(marks, bias.view(np.float32)))
            for place, marks, bias in zip(loads[::3], loads[1::3], loads[2::3], strict=True)
        ],
        *(pairs[start : start + num_ranks] for start in range(0, 4 * num_ranks, num_ranks)),
    )
