import functools

import jax
import pytest

from tests.models.reference import write_case


@pytest.fixture(autouse=True, scope="package")
def quick_compiles():
    """These tests compile many programs and run each once, so LLVM's optimisations only cost time."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture(scope="session")
def case_folder(tmp_path_factory):
    """Gives the checkpoint of a case. It is shared: a test that edits one writes its own."""
    return functools.cache(lambda case: write_case(tmp_path_factory.mktemp(case), case))
