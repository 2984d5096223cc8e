"""Turns the scheduler's plans into the arrays of one step. A steady decode takes no Python loop here."""

import itertools
import operator
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from pagejax.pallas_kernels.recurrent.batch import NEW_SEQUENCE
from pagejax.runtime.device.runner import Needs, PackedStep
from pagejax.runtime.device.sampler import IN_PROMPT, IS_STOP, ONE_OUTPUT, TokenTables
from pagejax.runtime.device.setup.blueprint import Blueprint
from pagejax.runtime.device.step_buffer import NUM_CONTROLS, Bucket, Controls, StepInputs
from pagejax.runtime.device.transfer import OUT_OF_RANGE
from pagejax.runtime.engine.sample import Sample
from pagejax.runtime.engine.scores import wanted_ids
from pagejax.scheduler import ScheduledItem, StepPlan

_GREEDY_BELOW = 1e-5
_item_numbers = operator.attrgetter("start", "num_tokens", "num_samples", "slot", "admitted")
_item_id = operator.attrgetter("request_id")


class RankRows(NamedTuple):
    """Whose results one rank's step gives."""

    sampled: list[Sample]  # for each row of logits
    scored: list[tuple[Sample, int]]  # for each prompt target: the position in the prompt


class Packer:
    """Remembers what each slot on the device holds, so that a step carries only what has changed."""

    def __init__(self, blueprint: Blueprint) -> None:
        self._blueprint = blueprint
        slots = (blueprint.target.num_ranks, blueprint.batch.max_num_seqs)
        self._controls = np.zeros((*slots, NUM_CONTROLS), np.int32)
        self._needs = np.zeros(slots, np.int32)
        self._num_pages = np.zeros(slots, np.int32)  # entries of its row of the page table that are written
        self._has_token = np.zeros(slots, bool)  # its next input is the token that it sampled last
        self._state_rows = np.zeros(slots, np.int32)  # the row of recurrent state that it wrote last
        self._padding_controls = Controls().encode()

    def pack(
        self, plans: tuple[StepPlan, ...], samples: Mapping[str, Sample], drafts: Mapping[str, list[int]]
    ) -> tuple[PackedStep, list[RankRows]]:
        numbers = [_numbers(plan.scheduled) for plan in plans]
        bucket = self._bucket([num_tokens for _, num_tokens, *_ in numbers])
        buffer = np.zeros((len(plans), sum(StepInputs.sizes(bucket))), np.int32)
        saves, loads = [plan.page_saves for plan in plans], [plan.page_loads for plan in plans]
        step = PackedStep(bucket, buffer.reshape(-1), Needs(0), None, [], [], [], saves, loads)
        rows = []
        for rank, plan in enumerate(plans):
            own = list(map(samples.__getitem__, map(_item_id, plan.scheduled)))
            inputs = StepInputs.split(buffer[rank], bucket)
            for index in np.flatnonzero(numbers[rank][-1]).tolist():
                self._admit(step, rank, plan.scheduled[index].slot, own[index])
            scored = self._pack_tokens(step, rank, inputs, plan.scheduled, numbers[rank], own, drafts)
            self._pack_pages(step, rank, inputs, plan, numbers[rank])
            if self._blueprint.num_states:
                self._pack_states(rank, inputs, plan)
            rows.append(RankRows(self._pack_rows(step, rank, inputs, numbers[rank], own), scored))
        if step.needs & Needs.SCORE:
            step.wanted_ids = wanted_ids([each.sampled for each in rows], bucket.num_rows)
        return step, rows

    def _bucket(self, counts_by_rank: list[np.ndarray]) -> Bucket:
        totals = [int(counts.sum()) for counts in counts_by_rank]
        decode_only = all(total == len(counts) for total, counts in zip(totals, counts_by_rank, strict=True))
        needed = max(totals)
        return next(
            b
            for b in self._blueprint.batch.buckets
            if b.decode_only == decode_only and b.num_tokens >= needed
        )

    def _admit(self, step: PackedStep, rank: int, slot: int, sample: Sample) -> None:
        vocab_size = self._blueprint.vocab_size
        needs = _needs(sample, vocab_size)
        self._controls[rank, slot] = _controls(sample, slot, needs).encode()
        self._needs[rank, slot], self._num_pages[rank, slot], self._has_token[rank, slot] = needs, 0, False
        if needs & Needs.TABLES:
            step.slot_loads.append((rank, slot, _token_tables(sample, vocab_size)))

    def _pack_tokens(
        self,
        step: PackedStep,
        rank: int,
        inputs: StepInputs,
        items: tuple[ScheduledItem, ...],
        numbers: np.ndarray,
        own: list[Sample],
        drafts: Mapping[str, list[int]],
    ) -> list[tuple[Sample, int]]:
        starts, counts, num_samples, slots, _ = numbers
        size = len(items)
        continues = self._has_token[rank, slots] & (counts == 1)
        self._has_token[rank, slots] = num_samples == 1
        inputs.num_seqs[0] = size
        inputs.query_starts[1 : size + 1] = np.cumsum(counts)
        inputs.query_starts[size + 1 :] = inputs.query_starts[size]
        inputs.kv_lens[:size], inputs.slots[:size], inputs.continues[:size] = (
            starts + counts,
            slots,
            continues,
        )

        scored: list[tuple[Sample, int]] = []
        targets: list[tuple[int, int]] = []
        for index in np.flatnonzero(~continues).tolist():
            item, sample, offset = items[index], own[index], int(inputs.query_starts[index])
            end = item.start + item.num_tokens
            tokens = sample.tokens(item.start, end)
            if item.num_samples > 1:
                tokens += drafts[sample.id][: item.num_samples - 1]
            inputs.token_ids[offset : offset + item.num_tokens] = tokens
            if sample.num_scored < len(sample.prompt_token_ids):
                prompt = sample.prompt_token_ids
                for position in range(item.start + 1, min(end + 1, len(prompt))):
                    scored.append((sample, position))
                    targets.append((offset + position - 1 - item.start, prompt[position]))
        step.prompt_targets.append(targets)
        return scored

    def _pack_pages(
        self, step: PackedStep, rank: int, inputs: StepInputs, plan: StepPlan, numbers: np.ndarray
    ) -> None:
        starts, counts, _, slots, _ = numbers
        written, needed = self._num_pages[rank, slots], self._blueprint.cache.pages_for(starts + counts)
        self._num_pages[rank, slots] = np.maximum(written, needed)
        indices: list[int] = []
        pages: list[int] = []
        width, num_parts = self._blueprint.table_width, len(self._blueprint.cache.pages.windows)
        for index in np.flatnonzero(needed > written).tolist():
            item, first, end = plan.scheduled[index], int(written[index]), int(needed[index])
            row = item.slot * num_parts * width
            indices += range(row + first, row + end)
            pages += item.pages[first:end]
        for slot, index, first_part, ids in plan.new_parts:
            start = (slot * num_parts + first_part) * width + index
            indices += range(start, start + len(ids) * width, width)
            pages += ids
        num_fitting = min(len(pages), step.bucket.num_table_writes)
        inputs.table_indices[:num_fitting], inputs.table_pages[:num_fitting] = (
            indices[:num_fitting],
            pages[:num_fitting],
        )
        inputs.table_indices[num_fitting:] = OUT_OF_RANGE
        step.table_writes.append(list(zip(indices[num_fitting:], pages[num_fitting:], strict=True)))

    def _pack_states(self, rank: int, inputs: StepInputs, plan: StepPlan) -> None:
        sources, targets = self._state_rows[rank].copy(), self._state_rows[rank]
        for slot, source, target in plan.state_moves:
            sources[slot], targets[slot] = NEW_SEQUENCE if source is None else source, target
        inputs.state_sources[:], inputs.state_targets[:] = sources[inputs.slots], targets[inputs.slots]

    def _pack_rows(
        self, step: PackedStep, rank: int, inputs: StepInputs, numbers: np.ndarray, own: list[Sample]
    ) -> list[Sample]:
        _, _, num_samples, slots, _ = numbers
        owners = np.repeat(np.arange(len(own)), num_samples)
        size, row_slots = len(owners), slots[owners]
        # An item's rows follow its last tokens.
        inputs.row_tokens[:size] = (
            inputs.query_starts[owners + 1] + np.arange(size) - np.cumsum(num_samples)[owners]
        )
        controls = inputs.row_controls.reshape(-1, NUM_CONTROLS)
        controls[:size], controls[size:] = self._controls[rank, row_slots], self._padding_controls
        step.needs |= int(np.bitwise_or.reduce(self._needs[rank, row_slots]))
        return list(map(own.__getitem__, owners.tolist()))


def _numbers(items: tuple[ScheduledItem, ...]) -> np.ndarray:
    """[5, items]: start, num_tokens, num_samples, slot and admitted."""
    flat = itertools.chain.from_iterable(map(_item_numbers, items))
    return np.fromiter(flat, np.int64, 5 * len(items)).reshape(-1, 5).T


def _needs(sample: Sample, vocab_size: int) -> Needs:
    params = sample.params
    is_random = params.temperature >= _GREEDY_BELOW
    wanted = {
        Needs.TABLES: params.has_penalties or params.logit_bias or params.min_tokens,
        Needs.GRAMMAR: sample.grammar,
        Needs.TOP_K: is_random and 0 < params.top_k < vocab_size,
        Needs.TOP_P: is_random and params.top_p < 1,
        Needs.DRAW: is_random,
        Needs.SCORE: params.logprobs is not None,
    }
    return Needs(sum(need for need, is_wanted in wanted.items() if is_wanted))


def _controls(sample: Sample, slot: int, needs: Needs) -> Controls:
    params, prompt_len = sample.params, len(sample.prompt_token_ids)
    return Controls(
        temperature=params.temperature if needs & Needs.DRAW else 0.0,
        top_p=params.top_p if needs & Needs.TOP_P else 1.0,
        min_p=params.min_p if needs & Needs.DRAW else 0.0,
        presence_penalty=params.presence_penalty,
        frequency_penalty=params.frequency_penalty,
        repetition_penalty=params.repetition_penalty,
        top_k=params.top_k if needs & Needs.TOP_K else 0,
        key_high=sample.key[0],
        key_low=sample.key[1],
        slot=slot,
        has_tables=int(Needs.TABLES in needs),
        num_counted=prompt_len + len(sample.token_ids),
        min_length=prompt_len + params.min_tokens,
    )


def _token_tables(sample: Sample, vocab_size: int) -> TokenTables:
    marks = np.bincount(np.array(sample.token_ids, int), minlength=vocab_size).astype(np.int32) * ONE_OUTPUT
    marks[sample.prompt_token_ids] |= IN_PROMPT
    marks[list(sample.stop_token_ids)] |= IS_STOP
    bias = np.zeros(vocab_size, np.float32)
    if logit_bias := sample.params.logit_bias:
        bias[list(logit_bias)] = list(logit_bias.values())
    return TokenTables(marks, bias)
