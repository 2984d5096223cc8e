"""MXFP4 experts, as gpt-oss has them: E2M1 values, with a power of two for each 32."""

import numpy as np

from pagejax.models.loading.quantized.format import Format, Layer, Scheme, Settings
from pagejax.models.loading.quantized.stored_weight import StoredWeight
from pagejax.models.loading.stored_tensor import Index, StoredTensor, Tensors

_SCHEME = Scheme(kind="fp4", group_shape=(1, 32), scale_dtype="F8_E8M0")
_BLOCK_BYTES = 16


def read_format(settings: Settings) -> Format:
    is_listed = settings.unconverted("modules_to_not_convert")
    return Format(
        method="mxfp4",
        mark=r"(?<=_proj)_(blocks|scales)",
        scheme=lambda names: _SCHEME,
        decode=_decode,
        leaves_out=lambda names: ".experts." not in names[0] or is_listed(names),
    )


def _decode(layer: Layer, scheme: Scheme) -> Tensors:
    """The blocks are [experts, out, in / 32, 16], and the float release has [experts, in, out]."""
    blocks = layer.pop("_blocks", ("U8",), (None,) * 4)
    *leading, count, width = blocks.shape
    if width != _BLOCK_BYTES:
        raise layer.fault("_blocks", f"has blocks of {width} bytes instead of {_BLOCK_BYTES}")

    def read(index: Index) -> np.ndarray:
        columns = index[-1]
        first, skipped = divmod(columns.start, width)
        found = blocks.read((*index[:-1], slice(first, -(-columns.stop // width)), slice(0, width)))
        return found.reshape(*found.shape[:2], -1)[..., skipped : skipped + columns.stop - columns.start]

    shape = (*leading, count * width * 2)
    values = StoredTensor((*leading, count * width), "U8", read)
    packed = scheme.weight(shape, values=values, scales=layer.scales("_scales", scheme.grid(shape)))
    return {layer.name: StoredWeight.of(layer.name, packed, is_transposed=True)}
