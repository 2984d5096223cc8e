"""A draft model beside the engine's own: on the same mesh, with KV under the same page ids."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from pagejax.models import BoundModel, ModelShape, open_model
from pagejax.models.quantization import check_name, quantized_in
from pagejax.models.step_form import StepForm, can_fuse
from pagejax.runtime.device.setup import memory
from pagejax.runtime.device.setup.cache_plan import CachePlan
from pagejax.runtime.device.setup.sizing import BatchSizes
from pagejax.runtime.device.setup.target import Target
from pagejax.runtime.device.weights import bytes_to_place
from pagejax.runtime.values.options import EngineOptions

LEAST_SHARED_VOCABULARY = 0.9
"""Models of one family differ in their padding and in a few special tokens."""


class DraftPlan(NamedTuple):
    model: BoundModel
    step_form: StepForm
    cache: CachePlan
    batch: BatchSizes
    max_model_len: int
    num_bytes: int  # on one device, its KV aside


@contextlib.contextmanager
def about_the_draft(options: EngineOptions) -> Iterator[None]:
    """Says which of the two models an error is about."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"The draft model {options.speculation.model}: {error}") from error


def plan_draft(
    options: EngineOptions, target: Target, shape: ModelShape, batch: BatchSizes, max_model_len: int
) -> DraftPlan | None:
    """`shape` and the sizes are those of the model that it drafts for."""
    config = options.speculation
    if config.model is None:
        return None
    with about_the_draft(options):
        check_name(config.quantization)
        source = open_model(
            config.model, options.load_format, revision=config.revision, download_dir=options.download_dir
        )
        _check_shape(source.shape, shape)
        max_model_len = min(max_model_len, source.shape.max_model_len)
        source = source.with_context(max_model_len)
        model = source.bind(target.mesh, target.dtype, quantization=config.quantization)
        # No trainer shares its weights, so it is fused wherever launches count.
        pays = {"gpu": True, "cpu": bool(quantized_in(model.abstract_params))}.get(target.platform, False)
        form = StepForm(model, fuse=pays and can_fuse(model.module(model.abstract_params)))
        module = form.module(form.abstract)
        # With no length beyond a window, every layer keeps all its pages: one row for each id.
        cache = CachePlan(module.layer_caches, target, module.layout, batch.page_size, 0, lambda _: 0)
        if cache.pools_of:
            raise ValueError("its recurrent state cannot forget a rejected draft. Choose another.")
    lean = (each for each in batch.buckets if each.num_rows == each.num_seqs)
    batch = batch._replace(buckets=tuple(each._replace(last_only=False) for each in lean), can_skip=False)
    num_bytes = (
        bytes_to_place(model.abstract_params, None, form)
        + memory.activation_bytes(options, source.shape, batch.buckets[-1], target.dtype)
        + memory.dequantized_bytes(module.params)
    )
    return DraftPlan(model, form, cache, batch, max_model_len, num_bytes)


def share_pages(cache: CachePlan, draft: DraftPlan) -> None:
    if window := cache.pages.windows[0]:
        raise ValueError(
            f"A draft model does not work with this model: all its layers have a window ({window} tokens at "
            "most), so it lets go of pages that the draft still reads. Use n-grams, or a max_model_len "
            "within the window."
        )
    cache.make_room_for(draft.cache)


def _check_shape(own: ModelShape, wanted: ModelShape) -> None:
    if not own.generates:
        raise ValueError("it has no head that generates tokens.")
    sizes = own.vocab_size, wanted.vocab_size
    if min(sizes) < LEAST_SHARED_VOCABULARY * max(sizes):
        raise ValueError(
            f"its vocabulary has {own.vocab_size} tokens, and the model's {wanted.vocab_size}. "
            "Choose one with the model's tokenizer."
        )
