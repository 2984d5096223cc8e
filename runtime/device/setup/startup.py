"""What an engine verifies about its devices before it loads any weights."""

import glob
import logging
import os

from pagejax.pallas_kernels.cpu import build as cpu_build
from pagejax.pallas_kernels.selfcheck import KernelMismatchError, check_backend
from pagejax.runtime.device.setup.blueprint import Blueprint

_logger = logging.getLogger(__name__)

_DEVICE_FILES = {"cuda": ("/dev/nvidia[0-9]*",), "tpu": ("/dev/accel[0-9]*",)}


def unused_accelerator_warning(platform: str) -> str | None:
    """Says so if this machine has an accelerator, but JAX runs on the CPU without having been told to."""
    if platform != "cpu" or os.environ.get("JAX_PLATFORMS") == "cpu":
        return None
    for extra, patterns in _DEVICE_FILES.items():
        if any(glob.glob(pattern) for pattern in patterns):
            return (
                f"This machine has a {extra.upper()} device, but JAX runs on the CPU. "
                f"In a clone of pagejax, run: pip install '.[{extra}]'"
            )
    return None


def check_devices(blueprint: Blueprint) -> None:
    """On an accelerator, holds the kernel to the reference on one small batch of the model's own shape."""
    if warning := unused_accelerator_warning(blueprint.platform):
        _logger.warning("%s", warning)
    if blueprint.platform != "cpu":
        check_kernel(blueprint)
    else:
        cpu_build.is_enabled()  # so that a wrong setting or a missing compiler shows before the first request


def check_kernel(blueprint: Blueprint) -> None:
    try:
        check_backend(
            blueprint.backend,
            num_heads=blueprint.shape.num_heads // blueprint.mesh.shape["tensor"],
            num_kv_heads=blueprint.kv_heads_per_shard,
            head_dim=blueprint.shape.head_dim,
            page_size=blueprint.page_size,
            dtype=blueprint.dtype,
            cache_dtype=blueprint.cache_dtype,
            interpret=blueprint.interpret,
            device=blueprint.mesh.local_devices[0],
        )
    except KernelMismatchError as error:
        raise ValueError(str(error)) from error
