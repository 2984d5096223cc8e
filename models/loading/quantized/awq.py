"""AWQ in its GEMM layout, as AutoAWQ writes it."""

import numpy as np

from pagejax.models.loading.quantized import words
from pagejax.models.loading.quantized.format import Format, Layer, Scheme, Settings
from pagejax.models.loading.stored_tensor import Index, StoredTensor, Tensors

_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of its eight outputs lies
_LOW = np.uint32(0x0F0F0F0F)


def read_format(settings: Settings) -> Format:
    older = {"bits": settings.get("w_bit"), "group_size": settings.get("q_group_size")}
    settings = Settings({**older, **settings.values}, settings.place)
    settings.choice("bits", (4,), 4)
    for name in ("version", "format", "checkpoint_format"):
        settings.choice(name, ("gemm",), "gemm")
    if settings.get("backend") == "llm-awq":
        raise settings.invalid("backend", '"autoawq": llm-awq packs in another way')
    settings.choice("zero_point", (True,), True)
    group_shape = (1, settings.group_size(128))
    scheme = Scheme(kind="int4", group_shape=group_shape, scale_dtype="F16", has_zero_points=True)
    return Format(
        method="awq",
        mark=r"\.q(weight|zeros)",
        scheme=lambda names: scheme,
        decode=_decode,
        leaves_out=settings.unconverted("modules_to_not_convert"),
    )


def _decode(layer: Layer, scheme: Scheme) -> Tensors:
    """qweight is [in, out / 8], scales [groups, out] and qzeros [groups, out / 8]."""
    packed = layer.pop(".qweight", ("I32",), (None, None))
    shape = (packed.shape[1] * 8, packed.shape[0])
    size_out, groups = scheme.grid(shape)
    scales = layer.scales(".scales", (groups, size_out))
    zeros = words.expanded(layer.pop(".qzeros", ("I32",), (groups, size_out // 8)), 8, "I8", _zero_points)

    def read(index: Index) -> np.ndarray:
        rows, columns = index
        first, skipped = divmod(rows.start, 8)
        block = packed.read((slice(2 * columns.start, 2 * columns.stop), slice(first, -(-rows.stop // 8))))
        return _by_output(block.view(np.uint32))[skipped : skipped + rows.stop - rows.start]

    values = StoredTensor((size_out, shape[1] // 2), "U8", read)
    return layer.weight(
        scheme.weight(shape, values=values, scales=scales.transposed(), zero_points=zeros.transposed())
    )


def _zero_points(block: np.ndarray) -> np.ndarray:
    return words.signed(block, 4).reshape(len(block), -1, 8)[..., _PLACES].reshape(len(block), -1)


def _by_output(block: np.ndarray) -> np.ndarray:
    """uint8 [out, in / 2] from uint32 [in, out / 8]. It moves whole words for as long as it can."""
    block = words.by_rows(block.T) ^ np.uint32(0x88888888)
    even, odd = block[:, 0::2], block[:, 1::2]
    halves = (even & _LOW | (odd & _LOW) << 4, even >> 4 & _LOW | odd & ~_LOW)
    outputs = [halves[place % 2].view(np.uint8)[:, place // 2 :: 4] for place in _PLACES]
    return np.stack(outputs, axis=1).reshape(len(block) * 8, -1)
