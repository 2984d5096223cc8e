"""What an engine verifies about its devices before it loads any weights."""

import glob
import logging
import os

from pagejax.models.quantization import quantized_in
from pagejax.pallas_kernels.cpu import build as cpu_build
from pagejax.pallas_kernels.selfcheck import KernelMismatchError, check_backend
from pagejax.runtime.device.setup.blueprint import Blueprint

_logger = logging.getLogger(__name__)

# From v5e on, a TPU's chips are VFIO groups.
_DEVICE_FILES = {"cuda": ("/dev/nvidia[0-9]*",), "tpu": ("/dev/accel[0-9]*", "/dev/vfio/[0-9]*")}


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
    """On an accelerator, holds the kernel to the reference on a small batch for each kind of layer."""
    if warning := unused_accelerator_warning(blueprint.target.platform):
        _logger.warning("%s", warning)
    blueprints = [blueprint, blueprint.draft] if blueprint.draft else [blueprint]
    if blueprint.target.platform != "cpu":
        for each in blueprints:
            check_kernel(each)
    # So that a wrong setting or a missing compiler shows before the first request.
    elif cpu_build.is_enabled() and any(quantized_in(each.model.abstract_params) for each in blueprints):
        cpu_build.is_enabled(cpu_build.QUANTIZED)


def check_kernel(blueprint: Blueprint) -> None:
    target = blueprint.target
    try:
        for page in blueprint.cache.one_page.values():
            check_backend(
                target.backend,
                num_heads=blueprint.model.source.shape.num_heads // target.num_shards,
                num_kv_heads=page.num_kv_heads,
                head_dim=page.head_dim,
                page_size=page.page_size,
                dtype=target.dtype,
                cache_dtype=target.cache_dtype,
                value_dim=page.value_dim,
                interpret=target.interpret,
                device=target.mesh.local_devices[0],
            )
    except KernelMismatchError as error:
        raise ValueError(str(error)) from error
