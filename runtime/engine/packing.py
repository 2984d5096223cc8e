"""Turns the scheduler's plans into the arrays of one step.

Each rank's batch has the plain decodes first, which are copied as arrays, and then the chunks, one by one.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from pagejax.pallas_kernels.recurrent.batch import NEW_SEQUENCE
from pagejax.runtime.device.history import history_row
from pagejax.runtime.device.runner import Needs, PackedStep
from pagejax.runtime.device.sampler import IN_PROMPT, IS_STOP, ONE_OUTPUT, TokenTables
from pagejax.runtime.device.setup.blueprint import Blueprint
from pagejax.runtime.device.step_buffer import NUM_CONTROLS, Bucket, Controls, StepInputs
from pagejax.runtime.device.transfer import OUT_OF_RANGE
from pagejax.runtime.engine.rows import Rows, Traits
from pagejax.runtime.engine.sample import Sample
from pagejax.runtime.values.sampling_params import FEW_LOGPROBS, LogitsProcessor
from pagejax.scheduler import StepPlan

_GREEDY_BELOW = 1e-5
_HISTORY = Needs.WORDS | Needs.PROCESSORS

Drafts = Mapping[str, list[int]]


class Packer:
    """Remembers what each slot on the device holds, so that a step carries only what has changed."""

    def __init__(self, blueprint: Blueprint) -> None:
        self._blueprint = blueprint
        num_ranks, self._num_slots = blueprint.target.num_ranks, blueprint.batch.max_num_seqs
        # These two are by the slots of all ranks, with one more for padding.
        self._padding = num_ranks * self._num_slots
        self._controls = np.tile(Controls().encode(), (self._padding + 1, 1))
        self._traits = np.tile(np.array(Traits(), np.int64)[:, None], self._padding + 1)
        self._state_rows = np.zeros(
            (num_ranks, self._num_slots), np.int32
        )  # of recurrent state, written last
        self._drafted: list[list[int]] = [[] for _ in range(num_ranks)]  # slots that verified drafts last
        self._counting = np.arange(self._num_slots + 1, dtype=np.int32)

    def pack(
        self, plans: Sequence[StepPlan], samples: Mapping[str, Sample], drafts: Drafts
    ) -> tuple[PackedStep, Rows]:
        bucket = self._bucket(plans, samples)
        buffer = np.zeros((len(plans), sum(StepInputs.sizes(bucket))), np.int32)
        saves, loads = [plan.page_saves for plan in plans], [plan.page_loads for plan in plans]
        step = PackedStep(bucket, buffer.reshape(-1), Needs(0), None, [], [], [], saves, loads)
        row_slots = np.full((len(plans), bucket.num_rows), self._padding)
        is_chunk = np.zeros(row_slots.shape, bool)
        scored = []
        for rank, plan in enumerate(plans):
            inputs = StepInputs.split(buffer[rank], bucket)
            num_decodes = self._pack_decodes(rank, inputs, plan, samples, row_slots[rank])
            is_chunk[rank, num_decodes:] = True
            self._pack_chunks(step, rank, inputs, plan, samples, drafts, row_slots[rank])
            scored.append(self._pack_targets(step, rank, plan, samples))
            self._pack_pages(step, inputs, plan)
            if self._blueprint.num_states:
                self._pack_states(rank, inputs, plan)
            self._controls.take(row_slots[rank], 0, inputs.row_controls.reshape(-1, NUM_CONTROLS), "clip")
        traits = Traits(*self._traits.take(row_slots.reshape(-1), 1))
        traits.is_watched[is_chunk.reshape(-1)] = True  # the scheduler takes a chunk's tokens by id
        step.needs = Needs(int(np.bitwise_or.reduce(traits.needs)))
        return step, Rows(row_slots.reshape(-1), traits, scored)

    def _bucket(self, plans: Sequence[StepPlan], samples: Mapping[str, Sample]) -> Bucket:
        num_tokens, num_rows, decode_only, reads_all = 0, 0, True, False
        for plan in plans:
            num_items, chunks = len(plan.scheduled), plan.scheduled.chunks
            num_extra = sum([item.num_tokens - 1 for item in chunks])
            num_tokens, decode_only = max(num_tokens, num_items + num_extra), decode_only and not num_extra
            num_rows = max(num_rows, num_items + sum([item.num_samples - 1 for item in chunks]))
            reads_all |= any(item.num_samples > 1 or samples[item.request_id].is_scoring for item in chunks)
        return self._blueprint.batch.bucket_for(num_tokens, decode_only, num_rows, reads_all)

    def _admit(self, step: PackedStep, rank: int, slot: int, sample: Sample) -> None:
        vocab_size, at = self._blueprint.vocab_size, rank * self._num_slots + slot
        needs = needs_of(sample, vocab_size)
        self._controls[at] = controls_of(sample, slot, needs).encode()
        self._traits[:, at] = _traits(sample, needs)
        if needs & Needs.TABLES:
            step.slot_loads.append((rank, slot, token_tables(sample, vocab_size)))
        if needs & _HISTORY:
            row = history_row(sample.history(), sample.bad_words, self._blueprint.pool.max_model_len)
            step.history_loads = [*step.history_loads, (rank, slot, row)]

    def _pack_decodes(
        self,
        rank: int,
        inputs: StepInputs,
        plan: StepPlan,
        samples: Mapping[str, Sample],
        row_slots: np.ndarray,
    ) -> int:
        """Each is one sequence, one token and one row. Returns how many there are."""
        decodes = plan.scheduled.decodes
        slots = np.frombuffer(decodes.slots, np.int64)
        size = len(slots)
        inputs.slots[:size], row_slots[:size] = slots, slots + rank * self._num_slots
        inputs.kv_lens[:size] = np.frombuffer(decodes.offsets, np.int64)[slots] + (decodes.time + 1)
        inputs.query_starts[:size] = inputs.row_tokens[:size] = self._counting[:size]
        inputs.continues[:size] = 1
        for slot in self._drafted[rank]:  # the device does not know which of its rows was the last accepted
            if decode := decodes.by_slot.get(slot):
                index = decodes.slots.index(slot)
                inputs.continues[index], inputs.token_ids[index] = 0, samples[decode.request_id].history()[-1]
        return size

    def _pack_chunks(
        self,
        step: PackedStep,
        rank: int,
        inputs: StepInputs,
        plan: StepPlan,
        samples: Mapping[str, Sample],
        drafts: Drafts,
        row_slots: np.ndarray,
    ) -> None:
        index = offset = row = len(plan.scheduled.decodes.slots)
        self._drafted[rank] = []
        for request_id, start, num_tokens, _, num_samples, slot, admitted in plan.scheduled.chunks:
            sample, end = samples[request_id], offset + num_tokens
            if admitted:
                self._admit(step, rank, slot, sample)
            tokens = sample.history()[start : start + num_tokens]
            if num_samples > 1:
                tokens = [*tokens, *drafts[request_id][: num_samples - 1]]
                self._drafted[rank].append(slot)
            inputs.token_ids[offset:end] = tokens
            inputs.query_starts[index], inputs.kv_lens[index] = offset, start + num_tokens
            inputs.slots[index] = slot
            for token in range(end - num_samples, end):  # its rows follow its last tokens
                inputs.row_tokens[row], row_slots[row] = token, rank * self._num_slots + slot
                row += 1
            index, offset = index + 1, end
        inputs.num_seqs[0], inputs.query_starts[index:] = index, offset

    def _pack_targets(
        self, step: PackedStep, rank: int, plan: StepPlan, samples: Mapping[str, Sample]
    ) -> list[tuple[Sample, int]]:
        """The prompt tokens to score."""
        scored: list[tuple[Sample, int]] = []
        targets: list[tuple[int, int, int]] = []
        offset = len(plan.scheduled.decodes.slots)
        for item in plan.scheduled.chunks:
            sample = samples[item.request_id]
            if sample.is_scoring:
                prompt, temperature = sample.prompt_token_ids, 0
                if self._blueprint.options.logprobs_mode == "processed_logprobs":
                    temperature = int(
                        Controls(*self._controls[rank * self._num_slots + item.slot]).temperature
                    )
                step.has_wide_prompts |= (sample.params.prompt_logprobs or 0) > FEW_LOGPROBS
                for position in range(item.start + 1, min(item.start + item.num_tokens + 1, len(prompt))):
                    scored.append((sample, position))
                    targets.append((offset + position - 1 - item.start, prompt[position], temperature))
            offset += item.num_tokens
        step.prompt_targets.append(targets)
        return scored

    def _pack_pages(self, step: PackedStep, inputs: StepInputs, plan: StepPlan) -> None:
        """The entries of the page table that this step is the first to use."""
        cache, width, decodes = self._blueprint.cache, self._blueprint.table_width, plan.scheduled.decodes
        num_parts, size = len(cache.pages.windows), len(decodes.slots)
        indices: list[int] = []
        pages: list[int] = []
        opens_page = inputs.kv_lens[:size] % cache.page_size == 1 % cache.page_size
        for slot in inputs.slots[:size][opens_page].tolist():
            index = (decodes.time + decodes.offsets[slot]) // cache.page_size
            indices.append(slot * num_parts * width + index)
            pages.append(decodes.by_slot[slot].pages[index])
        for item in plan.scheduled.chunks:
            first = 0 if item.admitted else cache.pages_for(item.start)
            end, row = cache.pages_for(item.start + item.num_tokens), item.slot * num_parts * width
            indices += range(row + first, row + end)
            pages += item.pages[first:end]
        for slot, index, first_part, ids in plan.new_parts:
            start = (slot * num_parts + first_part) * width + index
            indices += range(start, start + len(ids) * width, width)
            pages += ids
        pack_table_writes(step, inputs, indices, pages)

    def _pack_states(self, rank: int, inputs: StepInputs, plan: StepPlan) -> None:
        sources, targets = self._state_rows[rank].copy(), self._state_rows[rank]
        for slot, source, target in plan.state_moves:
            sources[slot], targets[slot] = NEW_SEQUENCE if source is None else source, target
        inputs.state_sources[:], inputs.state_targets[:] = sources[inputs.slots], targets[inputs.slots]


def pack_table_writes(step: PackedStep, inputs: StepInputs, indices: list[int], pages: list[int]) -> None:
    """The next rank's. What its buffer has no room for goes ahead of the step."""
    num_fitting = min(len(pages), step.bucket.num_table_writes)
    inputs.table_indices[:num_fitting] = indices[:num_fitting]
    inputs.table_pages[:num_fitting] = pages[:num_fitting]
    inputs.table_indices[num_fitting:] = OUT_OF_RANGE
    step.table_writes.append(list(zip(indices[num_fitting:], pages[num_fitting:], strict=True)))


def _traits(sample: Sample, needs: Needs) -> Traits:
    num_named = len(sample.params.logprob_token_ids or ())
    num_alternatives = 0 if num_named else sample.params.logprobs or 0
    return Traits(sample.number, needs, sample.is_watched, num_alternatives, num_named)


def needs_of(sample: Sample, vocab_size: int) -> Needs:
    params = sample.params
    is_random = params.temperature >= _GREEDY_BELOW
    wanted = {
        Needs.TABLES: params.has_penalties
        or params.logit_bias
        or params.min_tokens
        or params.allowed_token_ids,
        Needs.GRAMMAR: sample.grammar,
        Needs.TOP_K: is_random and 0 < params.top_k < vocab_size,
        Needs.TOP_P: is_random and params.top_p < 1,
        Needs.DRAW: is_random,
        Needs.SCORE: params.logprobs is not None,
        Needs.WIDE: (params.logprobs or 0) > FEW_LOGPROBS,
        Needs.WORDS: sample.bad_words,
        Needs.PROCESSORS: params.logits_processors,
    }
    return Needs(sum(need for need, is_wanted in wanted.items() if is_wanted))


def controls_of(sample: Sample, slot: int, needs: Needs) -> Controls:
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
        num_counted=len(sample.history()),
        min_length=prompt_len + params.min_tokens,
        prompt_length=prompt_len if needs & _HISTORY else 0,
    )


def processor_rows(
    asking: Sequence[tuple[int, Sample]], num_ranks: int, num_rows: int
) -> list[tuple[LogitsProcessor, list[list[int]]]]:
    """Every row's first processor, then its second, and so on. Rows that share one get it together."""
    found: dict[tuple[int, int], tuple[LogitsProcessor, list[list[int]]]] = {}
    for row, sample in asking:
        for place, processor in enumerate(sample.params.logits_processors or ()):
            _, by_rank = found.setdefault((place, id(processor)), (processor, [[] for _ in range(num_ranks)]))
            by_rank[row // num_rows].append(row % num_rows)
    return [found[key] for key in sorted(found, key=lambda key: key[0])]


def token_tables(sample: Sample, vocab_size: int) -> TokenTables:
    marks = np.bincount(np.array(sample.token_ids, int), minlength=vocab_size).astype(np.int32) * ONE_OUTPUT
    marks[sample.prompt_token_ids] |= IN_PROMPT
    marks[list(sample.stop_token_ids)] |= IS_STOP
    bias = np.zeros(vocab_size, np.float32)
    if allowed := sample.params.allowed_token_ids:
        bias[:] = -np.inf
        bias[list(allowed)] = 0
    if logit_bias := sample.params.logit_bias:
        bias[list(logit_bias)] += list(logit_bias.values())
    return TokenTables(marks, bias)
