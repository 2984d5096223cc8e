"""A ring of slots in shared memory that one warpgroup fills for itself, some steps ahead of their use.

Step `i` has slot `i % stages`. With TMA each slot has a barrier; before Hopper, `cp.async` counts its groups.
The comments R0 to R2 are the lines of the protocol in docs/mosaic.md. Every fill must make the same number of
copies. Nothing is in flight when `run` returns, so it may be called again.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax import lax
from jax.experimental import pallas as pl

from pagejax.pallas_kernels.mosaic.machine import Machine, Ref, plgpu

Carry = TypeVar("Carry")
Copies = Sequence[tuple[Ref, Ref]]  # from global memory, to shared memory


def barriers(machine: Machine, stages: int, copies_per_fill: int) -> Any:
    return plgpu.Barrier(num_arrivals=copies_per_fill, num_barriers=stages) if machine.has_tma else ()


def run(
    machine: Machine,
    landed: Ref,  # made by `barriers`
    stages: int,
    num_steps: jax.Array | int,
    copies: Callable[[jax.Array, jax.Array], Copies],  # of a step and its slot
    use: Callable[[jax.Array, jax.Array, Carry], Carry],  # likewise
    carry: Carry,
) -> Carry:
    def fill(pairs: Copies, slot: jax.Array) -> None:
        for source, destination in pairs:
            if machine.has_tma:
                plgpu.copy_gmem_to_smem(source, destination, landed.at[slot])
            elif machine.interpret:  # which has no `cp.async`
                destination[...] = source[...]
            else:
                plgpu.copy_gmem_to_smem(source, destination, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)

    def wait(step: jax.Array, slot: jax.Array, copies_per_fill: int) -> None:
        if machine.has_tma:
            plgpu.barrier_wait(landed.at[slot])
        elif not machine.interpret:
            lax.cond(
                step + stages <= num_steps,
                lambda: plgpu.wait_gmem_to_smem((stages - 1) * copies_per_fill),
                lambda: plgpu.wait_gmem_to_smem(0),
            )

    def fence() -> None:
        if machine.has_tma:  # Pallas itself makes the warps meet before a `cp.async`
            plgpu.commit_smem()

    def body(step: jax.Array, carry: Carry) -> Carry:
        slot = lax.rem(step, stages)
        # Worked out first, so that the loads of any indices are under way during the wait.
        upcoming = copies(lax.min(step + stages, num_steps - 1), slot)
        wait(step, slot, len(upcoming))  # R1
        carry = use(step, slot, carry)

        @pl.when(step + stages < num_steps)
        def _() -> None:  # R2
            fence()
            fill(upcoming, slot)

        return carry

    fence()  # R0
    lax.fori_loop(0, lax.min(stages, num_steps), lambda step, _: fill(copies(step, step), step), None)
    return lax.fori_loop(0, num_steps, body, carry)  # type: ignore[no-any-return]
