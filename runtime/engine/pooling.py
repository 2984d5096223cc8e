"""The last token of each prompt that asked for an embedding or for scores."""

from collections.abc import Mapping, Sequence

import numpy as np

from pagejax.models import ModelSource
from pagejax.models.config import Fields
from pagejax.models.families.heads import why_no_embeddings
from pagejax.runtime.device.runner import PackedStep, StepResult
from pagejax.runtime.device.step_buffer import SCORE_ROWS
from pagejax.runtime.engine.sample import Sample
from pagejax.runtime.values.messages import Ended, Pooled
from pagejax.runtime.values.pooling import Heads
from pagejax.scheduler import StepPlan

PoolTargets = Sequence[tuple[int, int, Sample]]  # a rank, the number among its targets, and whose that is


def heads_of(source: ModelSource) -> Heads:
    shape, outer = source.shape, Fields(source.config)
    names = outer.section("id2label") if shape.num_labels else {}
    return Heads(
        shape.generates,
        shape.hidden_size,
        tuple(str(names.get(str(index), f"LABEL_{index}")) for index in range(shape.num_labels)),
        outer.get("problem_type"),
        (outer.section("text_config") or outer.values).get("pad_token_id"),
        why_no_embeddings(source.folder),
    )


def pack_pooled(step: PackedStep, plans: Sequence[StepPlan], samples: Mapping[str, Sample]) -> PoolTargets:
    """Sets `step.pool_targets`, if a prompt that wants pooling ends in this step."""
    targets = []
    for rank, plan in enumerate(plans):
        offset = len(plan.scheduled.decodes.slots)
        for item in plan.scheduled.chunks:
            sample, offset = samples[item.request_id], offset + item.num_tokens
            if sample.pooling and item.start + item.num_tokens == len(sample.history()):
                step.pool_targets = step.pool_targets or [[] for _ in plans]
                targets.append((rank, len(step.pool_targets[rank]), sample))
                step.pool_targets[rank].append((offset - 1,))
    return targets


def read_pooled(
    targets: PoolTargets, result: StepResult, weight_version: int
) -> tuple[list[Pooled], list[Ended]]:
    """Waits for the step. A sample that meets a NaN ends with an error."""
    updates, ends = [], []
    for rank, number, sample in targets:
        if sample.is_open and (pooling := sample.pooling):
            chunk, row = divmod(number, SCORE_ROWS)
            hidden, scores = result.pooled[chunk]
            values = np.asarray(scores if pooling.is_score else hidden)[rank * SCORE_ROWS + row]
            if np.isfinite(values).all():
                updates.append(Pooled(sample.id, pooling.output(values), weight_version))
            else:
                cause = "The hidden state is not finite. Check the weights, or try a wider dtype."
                ends.append(Ended(sample.id, "error", cause))
    return updates, ends
