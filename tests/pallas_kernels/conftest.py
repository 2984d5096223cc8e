from tests.support.compiling import _compile_quickly  # noqa: F401 (a fixture)
