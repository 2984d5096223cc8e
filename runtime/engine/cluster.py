"""The binary in several processes: process 0 schedules, and the others launch the steps that it sends."""

import atexit
import contextlib
import dataclasses
import enum
import logging
import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import jax
import numpy as np
from flax import serialization
from jax.experimental import multihost_utils

from pagejax.models.step_form import StepWeights
from pagejax.runtime.device import processes
from pagejax.runtime.device.runner import Needs, PackedStep, Runner, StepResult
from pagejax.runtime.device.sampler import TokenTables
from pagejax.runtime.device.setup.blueprint import Blueprint
from pagejax.runtime.device.step_buffer import Bucket
from pagejax.runtime.engine.engine import Engine
from pagejax.runtime.values.options import EngineOptions

_logger = logging.getLogger(__name__)

_FIRST_FRAME, _NEXT_FRAME = 2**15, 2**20  # bytes; fixed, so that sending never compiles
_LENGTH_BYTES = 8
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
    _broadcast(bytes(_FIRST_FRAME))  # compiles both frames
    if isinstance(engine.runner, _Leader):
        engine.runner.start()
        return engine
    _follow(engine.runner, engine.weights.for_step())


class _Leader(Runner):
    """Announces each call before making it, so that all processes launch the same programs in one order."""

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        self._lock = threading.Lock()
        self._closed = threading.Event()

    @property
    def decides_alone(self) -> bool:
        return True

    def start(self) -> None:
        threading.Thread(target=self._keep_alive, name="pagejax-keep-alive", daemon=True).start()
        atexit.register(self.close)

    def launch(self, weights: StepWeights, step: PackedStep) -> StepResult:
        with self._announced(_Order.STEP, [getattr(step, each.name) for each in dataclasses.fields(step)]):
            return super().launch(weights, step)

    def warm_up(self, show_progress: bool) -> None:
        with self._announced(_Order.WARM_UP):
            super().warm_up(show_progress)

    def recover(self) -> None:
        """The processes' states cannot be brought back in line, so a failed step ends the cluster."""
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
    def _announced(self, order: _Order, fields: Sequence[Any] = ()) -> Iterator[None]:
        with self._lock:
            if self._closed.is_set():
                raise RuntimeError("The cluster has ended.")
            try:
                _broadcast(serialization.msgpack_serialize(_plain([order, fields]), in_place=True))
            except Exception as error:
                self._give_up(f"A host was lost: {str(error)[:300]}")
                raise RuntimeError("A host was lost.") from error
            yield

    def _give_up(self, reason: str) -> None:
        if not self._closed.is_set():
            self._closed.set()
            _logger.error("%s Ending this process.", reason)
            # Open requests get their errors first. A normal exit would wait for the lost process.
            threading.Thread(target=_exit_soon).start()


def _exit_soon() -> NoReturn:
    time.sleep(_LAST_WORDS_SECONDS)
    os._exit(1)


def _follow(runner: Runner, weights: StepWeights) -> NoReturn:
    _logger.info("Process %d follows process 0.", jax.process_index())
    try:
        while True:
            order, step = serialization.msgpack_restore(_broadcast(b""))
            if order == _Order.STEP:
                runner.launch(weights, _step_of(*step))
            elif order == _Order.WARM_UP:
                runner.warm_up(show_progress=False)
            elif order == _Order.CLOSE:
                sys.exit(0)
    except Exception as error:
        _logger.error("A step failed or a host was lost: %s Ending this process.", str(error)[:300])
        os._exit(1)


def _broadcast(data: bytes) -> bytes:
    """Process 0's bytes. They travel behind their length, in frames of fixed sizes."""
    message = len(data).to_bytes(_LENGTH_BYTES) + data

    def frame(start: int, size: int) -> bytes:
        own = np.frombuffer(message[start : start + size].ljust(size, b"\0"), np.int32)
        return np.asarray(multihost_utils.broadcast_one_to_all(own)).tobytes()

    first = frame(0, _FIRST_FRAME)
    end = _LENGTH_BYTES + int.from_bytes(first[:_LENGTH_BYTES])
    rest = (frame(start, _NEXT_FRAME) for start in range(_FIRST_FRAME, end, _NEXT_FRAME))
    return b"".join([first, *rest])[_LENGTH_BYTES:end]


def _plain(value: Any) -> Any:
    """As MessagePack takes it. Pickle would let whoever reaches the unguarded collectives run code."""
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value.value if isinstance(value, enum.Enum) else value


def _step_of(bucket: Any, buffer: Any, needs: int, allowed: Any, slot_loads: Any, *pairs: Any) -> PackedStep:
    loads = [(rank, slot, TokenTables(*rows)) for rank, slot, rows in slot_loads]
    return PackedStep(Bucket(*bucket), buffer, Needs(needs), allowed, loads, *pairs)
