"""How the GPU kernels cut up a product."""

import math
from typing import NamedTuple

from pagejax.pallas_kernels.gpu import Card
from pagejax.pallas_kernels.matmul.grouped.tiles import tile_height
from pagejax.pallas_kernels.matmul.quantized.weight import QuantizedWeight


class Tiling(NamedTuple):
    height: int  # tokens
    width: int  # outputs
    depth: int  # inputs a step
    stages: int
    splits: int  # programs that share a tile's inputs. XLA adds their parts.


def shared_inputs(weight: QuantizedWeight) -> list[int]:
    """The sizes of the groups that cut the inputs: the weight's, and the activations'."""
    sizes = weight.group_shape[1], weight.activation_group
    return [size for size in sizes if size and size < weight.stored_shape[-1]]


def for_mosaic(card: Card, num_rows: int, weight: QuantizedWeight) -> Tiling:
    height, size_out = _height(num_rows, weight, least=8), weight.stored_shape[-2]
    has_wgmma = card.capability[0] == 9
    height = height if has_wgmma else min(height, 64)  # `mma` has its operands in registers too
    width = math.gcd(size_out, 128 if height > 32 and weight.activations is None and has_wgmma else 64)
    row_bytes = 64 if (height > 32 and weight.is_packed) or (weight.activations and not has_wgmma) else 128
    depth = row_bytes * (2 if weight.is_packed else 1)
    step_bytes = width * row_bytes + height * depth * (1 if weight.activations else 2)
    stages = max(2, min(4, (96 << 10) // step_bytes))
    return Tiling(height, width, depth, stages, _splits(card, num_rows, weight, height, width, depth))


def for_triton(card: Card, num_rows: int, weight: QuantizedWeight) -> Tiling:
    height = _height(num_rows, weight, least=16)
    width, depth = 64, 128
    if weight.activations:  # whose products are scaled, so a step lies in one group
        depth = math.gcd(depth, *shared_inputs(weight))
    stages = 3 if height < 128 else 2
    return Tiling(height, width, depth, stages, _splits(card, num_rows, weight, height, width, depth))


def _height(num_rows: int, weight: QuantizedWeight, least: int) -> int:
    if weight.ndim == 3:
        return tile_height(num_rows, len(weight), least=16)
    return tile_height(num_rows - 1, 1, least)


def _splits(card: Card, num_rows: int, weight: QuantizedWeight, height: int, width: int, depth: int) -> int:
    """A few rows wait on memory, and want enough programs to draw on all of it."""
    size_out, size_in = weight.stored_shape[-2:]
    num_tiles = max(-(-num_rows // height), min(num_rows, len(weight)) if weight.ndim == 3 else 1)
    wanted = (4 if height <= 32 else 2) * card.cores // (num_tiles * -(-size_out // width))
    return max(1, min(wanted, 8, size_in // (2 * depth)))
