"""Drafts from a second, smaller model.

Its KV lies in buffers of its own, under the page ids that the scheduler gave the sample. It reads a sample
only once that is to have drafts, so it costs nothing while none pay. It draws with the random numbers that
the model will use at the same position: the closer the two distributions, the more often the tokens agree.
"""

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from pagejax.runtime.device.runner import Needs, PackedStep, Runner
from pagejax.runtime.device.setup.blueprint import Blueprint
from pagejax.runtime.device.setup.draft import LEAST_SHARED_VOCABULARY, about_the_draft
from pagejax.runtime.device.step_buffer import NUM_CONTROLS, Controls, StepInputs
from pagejax.runtime.engine.packing import controls_of, needs_of, pack_table_writes, token_tables
from pagejax.runtime.engine.sample import Sample
from pagejax.runtime.engine.speculation.guesses import Reading
from pagejax.runtime.text.tokenizer import Tokenizer
from pagejax.runtime.text.tokenizer_files import has_vocabulary
from pagejax.scheduler import ScheduledItem, StepPlan

_FOLLOWED = Needs.TABLES | Needs.TOP_K | Needs.TOP_P | Needs.DRAW  # of a sample's ways to shape its logits
_NO_LABEL = 0


class Pass(NamedTuple):
    """One run of the draft model."""

    num_tokens: int  # of the fullest rank
    seconds: float


class _Work(NamedTuple):
    """A sample's part in one pass."""

    sample: Sample
    reading: Reading
    item: ScheduledItem
    end: int  # the tokens that are read after it
    tokens: Sequence[int] | None  # None for the one that the pass before drew, which is on the device


class DraftModel:
    def __init__(self, blueprint: Blueprint, runner: Runner) -> None:
        """`blueprint` is the draft model's, and `runner` the engine's."""
        self.max_len = blueprint.pool.max_model_len
        options, batch = blueprint.options, blueprint.batch
        self._blueprint, self._runner, self.page_size = blueprint, runner, batch.page_size
        # Catching up delays everyone, so it is held to the limits of a prefill.
        self._budget = batch.max_num_batched_tokens
        if options.max_background_prefill_tokens:  # beside the two tokens that a round can leave unread
            self._budget = min(self._budget, options.max_background_prefill_tokens + 2 * batch.max_num_seqs)
        self._last_token = blueprint.model.source.shape.vocab_size - 1
        # A hash of all tokens up to a page's end, if the draft KV in it is theirs. Nothing else writes there,
        # so a label holds whatever the scheduler does with the page. A wrong one could only cost acceptance.
        self._labels = np.full((blueprint.target.num_ranks, blueprint.pool.num_pages), _NO_LABEL, np.int64)
        self._padding = Controls().encode()

    def forget(self) -> None:
        """For when its buffers may have been freed."""
        self._labels[:] = _NO_LABEL

    def lag(self, reading: Reading, tokens: Sequence[int]) -> int:
        """How many of a sample's `tokens` it has yet to read. It skips the shared pages that it has read."""
        while reading.num_labelled < len(reading.cached_pages):
            label, page = self._next_label(reading, tokens), reading.cached_pages[reading.num_labelled]
            if self._labels[reading.rank, page] != label:
                break
            reading.label, reading.num_labelled = label, reading.num_labelled + 1
            reading.num_read = max(reading.num_read, reading.num_labelled * self.page_size)
        return len(tokens) - reading.num_read

    def within_budget(self, wanted: Mapping[str, int], samples: Mapping[str, Sample]) -> dict[str, int]:
        """Those that one pass can bring up to date keep their drafts. The next reads on, without any."""
        kept, left = {}, [self._budget] * len(self._labels)
        lags = {name: self.lag(_reading(samples[name]), samples[name].history()) for name in wanted}
        for name in sorted(wanted, key=lags.__getitem__):
            reading = _reading(samples[name])
            reading.is_begun = True
            if left[reading.rank] > 0:
                kept[name] = wanted[name] if lags[name] <= left[reading.rank] else 0
                left[reading.rank] -= lags[name]
        return kept

    def run(
        self, plans: Sequence[StepPlan], wanted: Mapping[str, int], samples: Mapping[str, Sample]
    ) -> tuple[dict[str, list[int]], list[Pass]]:
        """The drafts that the plans have room for. It waits for the device once, twice to catch up."""
        first = [self._first_pass(plan, wanted, samples) for plan in plans]
        if not any(first):
            return {}, []
        drafting = [[work for work in own if work.item.num_samples > 1] for own in first]
        depth = max([work.item.num_samples - 1 for own in drafting for work in own], default=0)
        start, size = time.monotonic(), max(sum(len(work.tokens or ()) for work in own) for own in first)
        launched, passes = [(first, self._launch(first))], []
        if size > 2 * max(map(len, drafting)):  # unlike the passes after it, so it is timed apart
            launched[0][1].block_until_ready()
            passes.append(Pass(size, time.monotonic() - start))
            start += passes[0].seconds
        for index in range(1, depth):
            works = [
                [w._replace(end=w.end + index, tokens=None) for w in own if w.item.num_samples > index + 1]
                for own in drafting
            ]
            launched.append((works, self._launch(works)))
        drafts: dict[str, list[int]] = {}
        for works, drawn in launched:
            for own, tokens in zip(works, np.asarray(drawn).reshape(len(works), -1).tolist(), strict=True):
                for work, token in zip(own, tokens, strict=False):
                    if work.item.num_samples > 1:  # a row that failed has no token, and any guess will do
                        drafts.setdefault(work.sample.id, []).append(max(token, 0))
        if num_alike := len(launched) - len(passes):
            passes += [Pass(max(map(len, drafting)), (time.monotonic() - start) / num_alike)] * num_alike
        for work in (work for own in first for work in own):
            work.reading.num_read = work.end
            self._label_pages(work)
        return drafts, passes

    def accept(self, reading: Reading, num_accepted: int, num_drafts: int) -> None:
        """It has read all drafts but the last. What it wrote for rejected ones counts as never read."""
        reading.num_read += min(num_accepted, num_drafts - 1)
        reading.is_begun = False

    def _first_pass(
        self, plan: StepPlan, wanted: Mapping[str, int], samples: Mapping[str, Sample]
    ) -> list[_Work]:
        """Reads what each sample has gained. One that wanted drafts and found no room is left alone."""
        items = [item for item in plan.scheduled.chunks if item.num_samples > 1]
        if not all(wanted.values()):
            items += [
                item for item in plan.scheduled if wanted.get(item.request_id) == 0 and not item.admitted
            ]
        works, left = [], self._budget
        for item in items:
            sample = samples[item.request_id]
            reading, tokens = _reading(sample), sample.history()
            if count := min(item.start + 1 - reading.num_read, left):
                end, left = reading.num_read + count, left - count
                works.append(_Work(sample, reading, item, end, tokens[reading.num_read : end]))
        return works

    def _launch(self, works: Sequence[Sequence[_Work]]) -> jax.Array:
        """Returns the token that each draws, in its rank's part."""
        lens = [[len(work.tokens or (0,)) for work in own] for own in works]
        needed, decode_only = max(map(sum, lens)), all(sum(own) == len(own) for own in lens)
        bucket = self._blueprint.batch.bucket_for(needed, decode_only)
        buffer = np.zeros((len(works), sum(StepInputs.sizes(bucket))), np.int32)
        step = PackedStep(bucket, buffer.reshape(-1), Needs(0), None, [], [], [], [], [], is_draft=True)
        for rank, own in enumerate(works):
            inputs, offset = StepInputs.split(buffer[rank], bucket), 0
            controls = inputs.row_controls.reshape(-1, NUM_CONTROLS)
            controls[:] = self._padding
            indices: list[int] = []
            pages: list[int] = []
            for index, (work, count) in enumerate(zip(own, lens[rank], strict=True)):
                reading, item = work.reading, work.item
                inputs.query_starts[index], inputs.kv_lens[index] = offset, work.end
                inputs.slots[index], inputs.row_tokens[index] = item.slot, offset + count - 1
                if work.tokens is None:
                    inputs.continues[index] = 1
                else:  # the model's vocabulary may be padded further
                    inputs.token_ids[offset : offset + count] = np.minimum(work.tokens, self._last_token)
                if item.num_samples > 1:
                    controls[index] = self._controls(step, work)
                    step.needs |= Needs(reading.needs)
                offset += count
                last = (work.end - 1) // self.page_size
                for page in item.pages[(work.end - count) // self.page_size : last + 1]:
                    self._labels[rank, page] = _NO_LABEL
                row = item.slot * self._blueprint.table_width
                indices += range(row + reading.num_listed, row + last + 1)
                pages += item.pages[reading.num_listed : last + 1]
                reading.num_listed = max(reading.num_listed, last + 1)
            inputs.num_seqs[0], inputs.query_starts[len(own) :] = len(own), offset
            pack_table_writes(step, inputs, indices, pages)
        return self._runner.launch([], step).tokens

    def _controls(self, step: PackedStep, work: _Work) -> np.ndarray:
        sample, reading, vocab_size = work.sample, work.reading, self._blueprint.vocab_size
        if reading.controls is None:
            reading.needs = needs = needs_of(sample, vocab_size) & _FOLLOWED
            reading.controls = controls_of(sample, work.item.slot, needs).encode()
            if needs & Needs.TABLES:
                step.slot_loads.append((reading.rank, work.item.slot, token_tables(sample, vocab_size)))
        return reading.controls

    def _label_pages(self, work: _Work) -> None:
        reading = work.reading
        while reading.num_labelled < reading.num_read // self.page_size:
            reading.label = self._next_label(reading, work.sample.history())
            self._labels[reading.rank, work.item.pages[reading.num_labelled]] = reading.label
            reading.num_labelled += 1

    def _next_label(self, reading: Reading, tokens: Sequence[int]) -> int:
        start = reading.num_labelled * self.page_size
        return hash((reading.label, *tokens[start : start + self.page_size]))


def check_tokenizer(draft: Blueprint, tokenizer: Tokenizer) -> None:
    """With other ids no draft would ever be accepted. A draft model may come without a tokenizer."""
    if not has_vocabulary(folder := draft.model.source.folder):
        return
    with about_the_draft(draft.options):
        own, wanted = Tokenizer(folder).backend.get_vocab(), tokenizer.backend.get_vocab()
        if (num_shared := len(own.items() & wanted.items())) < LEAST_SHARED_VOCABULARY * len(wanted):
            raise ValueError(
                f"its tokenizer gives only {num_shared} of the model's {len(wanted)} tokens the same id. "
                "Choose one with the model's tokenizer."
            )


def _reading(sample: Sample) -> Reading:
    assert sample.guesses and sample.guesses.reading
    return sample.guesses.reading
