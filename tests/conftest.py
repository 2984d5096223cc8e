import os
import shutil
import tempfile
from pathlib import Path

import pytest

# Before JAX is imported: the tests of ranks and shards run on eight real CPU devices.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_ENTRY_SIZE_BYTES", "-1")
_CACHE = "JAX_COMPILATION_CACHE_DIR"


def pytest_configure(config):
    """Compiling is most of a test's time, so the workers, engines and servers of a run share programs."""
    if _CACHE not in os.environ:
        folder = os.environ[_CACHE] = tempfile.mkdtemp(prefix="pagejax-compiled-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


@pytest.fixture(scope="session")
def compilation_cache():
    return Path(os.environ[_CACHE])
