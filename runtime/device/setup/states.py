"""How many rows of recurrent state there are, and which options a model's caches rule out."""

from pagejax.runtime.device.setup.cache_plan import CachePlan
from pagejax.runtime.device.setup.memory import GB, Budget
from pagejax.runtime.values.options import EngineOptions

_AMPLE_SNAPSHOTS = 16  # however few the slots are


def check_options(options: EngineOptions, cache: CachePlan) -> None:
    if cache.pools_of and options.num_speculative_tokens:
        raise ValueError(
            "num_speculative_tokens does not work with this model: its recurrent state cannot forget "
            "a rejected draft. Leave it out."
        )
    if options.num_state_snapshots and not cache.pools_of:
        raise ValueError("num_state_snapshots has no effect: this model keeps no recurrent state.")
    for name in ("host_cache_gb", "kv_cache_dtype"):
        if not cache.page_bytes and getattr(options, name) != getattr(EngineOptions, name):
            raise ValueError(f"{name} has no effect: this model keeps recurrent state only, and no pages.")


def size_states(budget: Budget, cache: CachePlan, max_num_seqs: int) -> tuple[int, int]:
    """The slots and the rows of a rank. Where no option fixes them, they take half of the room at most."""
    options = budget.options
    if not cache.pools_of:
        return max_num_seqs, 0
    free = budget.free - (options.num_pages or 0) * cache.page_bytes
    num_rows = min(free // 2, budget.most_by_default) // cache.state_bytes
    if not options.max_num_seqs:
        fitting = num_rows // 3 if options.enable_prefix_caching else num_rows
        fitting = max(1, fitting) if fitting < 8 else fitting // 8 * 8
        max_num_seqs = min(max_num_seqs, fitting, options.num_state_snapshots or max_num_seqs)
    num_snapshots = 0
    if options.enable_prefix_caching:
        ample = min(max(2 * max_num_seqs, _AMPLE_SNAPSHOTS), num_rows - max_num_seqs)
        num_snapshots = options.num_state_snapshots or max(max_num_seqs, ample)
    if (size := (max_num_seqs + num_snapshots) * cache.state_bytes) > budget.free > 0:
        raise ValueError(
            f"The recurrent states of {max_num_seqs} sequences and {num_snapshots} snapshots take "
            f"{size / GB:.2f} GB, but {budget.free / GB:.2f} GB of each device are free. Lower max_num_seqs"
            + ", lower num_state_snapshots or turn off enable_prefix_caching" * bool(num_snapshots)
            + f".{budget.fraction_advice(size)}"
        )
    return max_num_seqs, max_num_seqs + num_snapshots
