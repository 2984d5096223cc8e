"""Launches, shared memory and tensor-core products, in the instructions that each generation of card has."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu
from jax.typing import DTypeLike

from pagejax.pallas_kernels.gpu import Card

plgpu: Any = mosaic_gpu  # its names differ among the versions of JAX that the types are checked with
Ref = Any  # Pallas has no public type for a kernel's references.

ROWS = 64  # of one warpgroup's product
MATRIX = plgpu.Layout.WGMMA  # how `wgmma` and `mma` both spread a result over a warpgroup's registers
PER_ROW, PER_COLUMN = MATRIX.reduce(1), MATRIX.reduce(0)

_MMA_DEPTH = 64  # the width of a tile in shared memory


class Product(NamedTuple):
    """`total + a @ b`, or `total + a @ b.T`. `b` is in shared memory, and `a` there or in registers."""

    total: jax.Array
    a: Ref | jax.Array
    b: Ref
    transposed: bool = False


@dataclasses.dataclass(frozen=True)
class Machine:
    card: Card
    interpret: object  # False, True or the interpreter's parameters

    @property
    def has_tma(self) -> bool:
        return self.card.capability >= (9, 0)

    @property
    def has_wgmma(self) -> bool:
        return self.card.capability[0] == 9

    def launch(
        self,
        kernel: Callable[..., None],
        name: str,
        grid: Mapping[str, int],
        *,
        inputs: Sequence[Any],
        updated: Sequence[jax.Array] = (),
        outputs: Sequence[jax.ShapeDtypeStruct] = (),
        scratch: Mapping[str, Any] | None = None,
        warpgroups: int = 1,
    ) -> list[jax.Array]:
        """Runs `kernel(*inputs, *updated, *outputs, **scratch)`. Returns `updated` and `outputs`."""
        refs = [jax.new_ref(x) for x in updated]
        results = plgpu.kernel(
            lambda inputs, *outputs, **scratch: kernel(*inputs, *refs, *outputs, **scratch),
            out_type=tuple(outputs),
            scratch_types=scratch or {},
            grid=tuple(grid.values()),
            grid_names=tuple(grid),
            num_threads=warpgroups,
            thread_name="warpgroup",
            kernel_name=name,
            compiler_params=plgpu.CompilerParams(
                approx_math=True, reduction_scratch_bytes=0, lowering_semantics=plgpu.LoweringSemantics.Lane
            ),
            interpret=plgpu.InterpretGPUParams() if self.interpret is True else self.interpret or None,
        )(tuple(inputs))
        return [*(jax.freeze(ref) for ref in refs), *results]

    def operand_buffer(self, shape: tuple[int, ...], dtype: DTypeLike) -> Any:
        """Shared memory in the swizzled tiles that the tensor cores read. Rows are multiples of 64 values."""
        itemsize = jnp.dtype(dtype).itemsize
        swizzle = self._swizzle(shape[-1] * itemsize)
        transforms = (plgpu.TilingTransform((8, swizzle // itemsize)), plgpu.SwizzleTransform(swizzle))
        return plgpu.SMEM(shape, dtype, transforms=transforms)

    def patch_layout(self, buffer: Ref, shape: tuple[int, ...]) -> Any:
        """For a part of an `operand_buffer` of 16-bit floats that is only loaded, changed and stored."""
        return plgpu.Layout.SMEM_GMEM_COPY(shape, buffer.dtype, swizzle=self._swizzle(2 * buffer.shape[-1]))

    def _swizzle(self, row_bytes: int) -> int:
        # `cp.async` gives each of four warps its own tiles, so the 16 rows of a page must be two tiles wide.
        return math.gcd(row_bytes if self.has_tma else row_bytes // 2, 128)

    def convert(self, x: jax.Array, dtype: DTypeLike) -> jax.Array:
        """Mosaic's direct way from int8 to bfloat16 takes an instruction that came with Hopper."""
        is_direct = x.dtype != jnp.int8 or self.card.capability >= (9, 0)
        return (x if is_direct else x.astype(jnp.float32)).astype(dtype)

    def multiply(self, *products: Product, once_issued: Callable[[], None] = lambda: None) -> list[jax.Array]:
        """Their results. When it returns, this warp has finished reading the operands."""
        # The interpreter has no `mma`, and before jax 0.12.2 no `wgmma` of these forms.
        if self.interpret and not (self.has_wgmma and jax.__version_info__ >= (0, 12, 2)):
            once_issued()
            results = [_by_dot(product) for product in products]
            if self.has_wgmma:  # which reads in order with TMA's writes, as plain loads do not
                plgpu.commit_smem()
            return results
        if not self.has_wgmma:
            once_issued()
            return [_by_mma(product) for product in products]

        def issue(totals: Sequence[Ref]) -> None:
            for total, (_, a, b, transposed) in zip(totals, products, strict=True):
                plgpu.wgmma(total, a, b.T if transposed else b)
            once_issued()

        return list(pl.run_state(issue)([plgpu.ACC.init(product.total) for product in products]))


def _by_dot(product: Product) -> jax.Array:
    total, a, b, transposed = product
    a, b = a[...].astype(jnp.float32), b[...].astype(jnp.float32)
    return total + jnp.dot(a, b.T if transposed else b)


def _by_mma(product: Product) -> jax.Array:
    total, a, b, transposed = product
    left_layout, right_layout = plgpu.Layout.MMA_LHS(b.dtype), plgpu.Layout.MMA_RHS(b.dtype)
    for start in range(0, a.shape[1], _MMA_DEPTH):
        inner = slice(start, min(start + _MMA_DEPTH, a.shape[1]))
        if isinstance(a, jax.Array):
            left = _as_left_operand(a[:, inner])
        else:
            left = plgpu.load(a.at[:, inner], layout=left_layout)
        right = plgpu.load(b.at[:, inner].T if transposed else b.at[inner], layout=right_layout)
        total = plgpu.mma(total, left, right)
    return total


def _as_left_operand(x: jax.Array) -> jax.Array:
    """Two results of `mma` side by side lie in the registers as its left operand does, unknown to Mosaic."""
    layout = plgpu.Layout.MMA_LHS(x.dtype)

    def rename(_: Any, result: Any) -> Any:
        operand = layout.to_mgpu()
        registers = result.registers.reshape(operand.registers_shape(x.shape))
        return type(result)(_registers=registers, _layout=operand, _is_signed=None)

    returned = plgpu.ShapeDtypeStruct(x.shape, x.dtype, layout=layout)
    return plgpu.inline_mgpu(arg_types=(MATRIX,), return_type=returned)(rename)(x)  # type: ignore[no-any-return]


def zeros(rows: int, columns: int) -> jax.Array:
    return in_layout(jnp.zeros((rows, columns), jnp.float32), MATRIX)


def in_layout(x: jax.Array, layout: Any) -> jax.Array:
    return plgpu.layout_cast(x, layout)  # type: ignore[no-any-return]


def iota(shape: tuple[int, ...], axis: int, layout: Any = MATRIX) -> jax.Array:
    return in_layout(lax.broadcasted_iota(jnp.int32, shape, axis), layout)


def load(ref: Ref, layout: Any) -> jax.Array:
    """From any address, with no promise that the accesses coalesce."""
    return plgpu.load(ref, layout=layout, optimized=False)  # type: ignore[no-any-return]


def store(ref: Ref, values: jax.Array) -> None:
    """Likewise. A JAX that has `plgpu.store` may refuse an assignment whose accesses do not coalesce."""
    if hasattr(plgpu, "store"):
        plgpu.store(ref, values, optimized=False)
    else:
        ref[...] = values
