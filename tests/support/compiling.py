"""A fixture for the folders whose tests spend their time compiling."""

import jax
import pytest


@pytest.fixture(autouse=True)
def _compile_quickly(request):
    """Compiling is most of a small test's time. This skips LLVM's passes, and none of XLA's own."""
    skip_passes = jax.default_backend() == "cpu" and not request.node.get_closest_marker("optimised")
    jax.config.update("jax_disable_most_optimizations", skip_passes)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
