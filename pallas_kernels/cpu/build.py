"""Compiles the C++ kernels for this very CPU on first use, and keeps the result in the user's cache."""

import ctypes
import functools
import hashlib
import itertools
import logging
import os
import platform
import shlex
import subprocess
import tempfile
import threading
from pathlib import Path

import jax
import jaxlib.version

_logger = logging.getLogger(__name__)

_FOLDER = Path(__file__).parent
# A library is the handlers.cc of a folder. Only a quantised model waits for the second to be built.
MAIN, QUANTIZED = ".", "quantized"
_TARGETS = {
    MAIN: (
        "pagejax_linear",
        "pagejax_grouped",
        "pagejax_low_rank",
        "pagejax_attention",
        "pagejax_convolution",
        "pagejax_delta_rule",
    ),
    QUANTIZED: ("pagejax_quantized",),
}
_SWITCH = "PAGEJAX_CPU_KERNELS"
_FLAGS = ("-std=c++17", "-O2", "-ftree-vectorize", "-ffp-contract=fast", "-fPIC")
_lock = threading.Lock()


class BuildError(Exception):
    """The compiler is missing, or fails."""


def is_enabled(part: str = MAIN) -> bool:
    """Whether programs for a CPU may call the kernels. Warns once if they cannot be built."""
    setting = os.environ.get(_SWITCH) or "auto"
    if setting not in ("auto", "on", "off"):
        raise ValueError(f"{_SWITCH} must be auto, on or off, got {setting!r}.")
    if setting == "off":
        return False
    with _lock:
        library = _register(part)
    if isinstance(library, ctypes.CDLL):
        return True
    if setting == "on":
        raise ValueError(f"{_SWITCH} is on, but {library}")
    _warn_once(library)
    return False


def has_int8_products() -> bool:
    """Whether the quantised kernels, once enabled, can multiply int8 by int8 on this CPU."""
    library = _register(QUANTIZED)
    return (
        isinstance(library, ctypes.CDLL) and ctypes.c_bool.in_dll(library, "pagejax_has_int8_products").value
    )


def build(compiler: list[str], folder: Path, part: str = MAIN) -> Path:
    """The shared library in `folder`, compiled unless it is there already and whole."""
    native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    # After a wrapper such as ccache, and before the user's flags so that they win.
    program = list(itertools.takewhile(lambda word: not word.startswith("-"), compiler))
    command = [*program, native, *compiler[len(program) :], *_FLAGS]
    # The predefined macros name the compiler and the CPU's features, so unlike hosts can share a home folder.
    macros = _run([*command, "-dM", "-E", "-x", "c++", os.devnull])
    handlers = _FOLDER / part / "handlers.cc"
    sources = [
        path.read_text() for path in sorted({handlers, *_FOLDER.glob("*.h"), *handlers.parent.glob("*.h")})
    ]
    key = _digest(repr((command, macros, sources, jaxlib.version.__version__)).encode())

    def name_of(library: Path) -> str:
        return f"{key}-{_digest(library.read_bytes())}.so"

    for library in folder.glob(f"{key}-*.so"):
        if library.name == name_of(library):  # loading a truncated one would kill the process
            return library
    _logger.info("Compiling the CPU kernels into %s.", folder)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:  # another process may be at it too
        partial, include = Path(scratch, "kernels.so"), ["-isystem", jax.ffi.include_dir()]
        _run([*command, *include, "-shared", "-pthread", str(handlers), "-o", str(partial)])
        return partial.replace(folder / name_of(partial))


@functools.cache
def _register(part: str) -> ctypes.CDLL | str:
    """Makes the kernels known to XLA, or says why it cannot."""
    try:
        library = _load(shlex.split(os.environ.get("CXX", "")) or ["c++"], part)
    except (BuildError, ValueError) as error:
        return f"the CPU kernels could not be built: {error}\nInstall g++ or clang++, or name one in CXX."
    except OSError as error:
        return f"the CPU kernels could not be loaded: {error}\nSet XDG_CACHE_HOME to a folder that allows it."
    for name in _TARGETS[part]:
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(library, name)), platform="cpu")
    return library


def _load(compiler: list[str], part: str) -> ctypes.CDLL:
    try:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pagejax", "kernels")
        return ctypes.CDLL(str(build(compiler, cache, part)))
    except (OSError, RuntimeError):  # there is no home, or it is read-only or mounted noexec
        with tempfile.TemporaryDirectory() as folder:
            return ctypes.CDLL(str(build(compiler, Path(folder), part)))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:24]


def _run(command: list[str]) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    except OSError as error:
        raise BuildError(error) from error
    if done.returncode:
        raise BuildError(f"{command[0]} exited with {done.returncode}. {done.stderr.strip()[:1000]}")
    return done.stdout


@functools.cache
def _warn_once(failure: str) -> None:
    _logger.warning(
        "pagejax runs slower, on XLA alone, because %s Set %s=off to silence this.", failure, _SWITCH
    )
