"""Shows the versions and devices, and holds each attention backend to the float64 reference."""

import importlib.metadata
import platform
import sys

from absl import flags

from pagejax import __version__
from pagejax.runtime.cli.engine_flags import configure_jax

_PACKAGES = ("jax", "jaxlib", "jax-cuda13-plugin", "jax-cuda12-plugin", "libtpu", "flax", "transformers")


def define_flags(flag_values: flags.FlagValues) -> None:
    """It has none."""


def run(flag_values: flags.FlagValues, args: list[str]) -> None:
    if args:
        raise ValueError(f"doctor takes no arguments, got {args[0]!r}.")
    print(f"pagejax {__version__}, Python {platform.python_version()}, {platform.platform()}")
    print(", ".join(f"{name} {version}" for name in _PACKAGES if (version := _version(name))))
    configure_jax()
    import jax

    from pagejax.pallas_kernels.attention.backends import BACKENDS, resolve_backend
    from pagejax.pallas_kernels.cpu import build as cpu_build
    from pagejax.runtime.device.setup.startup import unused_accelerator_warning

    for device in jax.devices():
        limit = (device.memory_stats() or {}).get("bytes_limit")
        print(
            f"device {device.id}: {device.device_kind}"
            + (f", {limit / 2**30:.1f} GB usable" if limit else "")
        )
    if warning := unused_accelerator_warning(jax.default_backend()):
        print(f"warning: {warning}")
    if jax.default_backend() == "cpu":
        print(f"C++ kernels for the CPU: {'on' if cpu_build.is_enabled() else 'off'}")
    default = resolve_backend("auto")
    passed = [_check(name, name == default) for name in BACKENDS]
    sys.exit(0 if all(passed) else 1)


def _check(backend: str, is_default: bool) -> bool:
    import jax
    import jax.numpy as jnp

    from pagejax.pallas_kernels.attention.backends import load_backend, why_unavailable
    from pagejax.pallas_kernels.selfcheck import check_backend

    if reason := why_unavailable(backend):
        print(f"{backend}{' (default)' * is_default}: unavailable: {reason}")
        return not is_default
    if (
        backend == "mosaic" and not is_default and jax.default_backend() != "cpu"
    ):  # a wrong barrier would hang
        print("mosaic: not checked, since it is not proven on this device")
        return True
    interpret = not is_default and backend != "xla"
    device = jax.devices("cpu")[0] if interpret else jax.devices()[0]
    in_float32 = device.platform == "cpu" and "float32" in load_backend(backend).LIMITS.floats
    dtype = jnp.dtype("float32" if in_float32 else "bfloat16")
    label = (
        f"{backend}{' (default)' * is_default}, {'interpreted' if interpret else 'run'} on {device.platform}"
    )
    shape = {"num_heads": 8, "num_kv_heads": 2, "head_dim": 128, "page_size": 16}
    try:
        error = check_backend(
            backend, **shape, dtype=dtype, cache_dtype=dtype, interpret=interpret, device=device
        )
    except Exception as failure:  # whatever stops a backend is this command's finding
        print(f"{label}: FAILED: {failure}")
        return False
    print(f"{label}: ok, error {error:.1e} in {dtype.name}")
    return True


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
