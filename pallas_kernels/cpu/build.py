"""Compiles the C++ kernels for this very CPU on first use, and keeps the result in the user's cache."""

import contextlib
import ctypes
import functools
import hashlib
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
_TARGETS = ("pagejax_linear", "pagejax_attention")
_SWITCH = "PAGEJAX_CPU_KERNELS"
_FLAGS = ("-std=c++17", "-O2", "-ftree-vectorize", "-ffp-contract=fast", "-fPIC")
_lock = threading.Lock()


class BuildError(RuntimeError):
    """The kernels cannot be compiled or loaded here."""


def is_enabled() -> bool:
    """Whether programs for a CPU may call the kernels. Warns once if they cannot be built."""
    setting = os.environ.get(_SWITCH) or "auto"
    if setting not in ("auto", "on", "off"):
        raise ValueError(f"{_SWITCH} must be auto, on or off, got {setting!r}.")
    if setting == "off":
        return False
    with _lock:
        failure = _register()
    if failure and setting == "on":
        raise ValueError(f"{_SWITCH} is on, but {failure}")
    if failure:
        _warn_once(failure)
    return not failure


def build(compiler: list[str], folder: Path) -> Path:
    """The shared library in `folder`, compiled unless it is there already."""
    native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    command = [compiler[0], native, *compiler[1:], *_FLAGS]
    # The predefined macros name the compiler and the CPU's features, so unlike hosts can share a home folder.
    macros = _run([*command, "-dM", "-E", "-x", "c++", os.devnull])
    sources = [path.read_text() for path in sorted(_FOLDER.iterdir()) if path.suffix in (".h", ".cc")]
    digest = hashlib.sha256(repr((command, macros, sources, jaxlib.version.__version__)).encode()).hexdigest()
    library = folder / f"{digest[:32]}.so"
    if not library.exists():
        _logger.info("Compiling the CPU kernels into %s.", folder)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:  # another process may be at it too
            partial = Path(scratch, library.name)
            include = ["-isystem", jax.ffi.include_dir()]
            _run(
                [*command, *include, "-shared", "-pthread", str(_FOLDER / "handlers.cc"), "-o", str(partial)]
            )
            partial.replace(library)
    return library


@functools.cache
def _register() -> str | None:
    """Makes the kernels known to XLA, or says why it cannot."""
    try:
        compiler = shlex.split(os.environ.get("CXX", "")) or ["c++"]
        with _cache_folder() as folder:
            library = ctypes.CDLL(str(build(compiler, Path(folder))))
    except (BuildError, OSError, ValueError) as error:
        return f"the CPU kernels could not be built: {error}\nInstall g++ or clang++, or name one in CXX."
    for name in _TARGETS:
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(library, name)), platform="cpu")
    return None


def _cache_folder() -> contextlib.AbstractContextManager[Path | str]:
    """A temporary one where the user's cannot be written."""
    with contextlib.suppress(OSError, RuntimeError):
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pagejax", "kernels")
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return contextlib.nullcontext(folder)
    return tempfile.TemporaryDirectory()


def _run(command: list[str]) -> str:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise BuildError(f"{command[0]} exited with {done.returncode}. {done.stderr.strip()[:1000]}")
    return done.stdout


@functools.cache
def _warn_once(failure: str) -> None:
    _logger.warning(
        "pagejax runs slower, on XLA alone, because %s Set %s=off to silence this.", failure, _SWITCH
    )
