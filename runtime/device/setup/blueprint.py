"""Everything about an engine that is known before any memory is allocated."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from flax import nnx

from pagejax.models import BoundModel, CausalLM, ModelSource, Params, open_model
from pagejax.models.lora.bank import BankForm
from pagejax.models.quantization import check_name, main_kind, quantized_in
from pagejax.models.source import NO_FOLDER, source_of
from pagejax.models.step_form import StepForm, can_fuse
from pagejax.runtime.device.forward import StepState
from pagejax.runtime.device.sampler import TokenTables
from pagejax.runtime.device.setup import memory, sizing, states
from pagejax.runtime.device.setup.cache_plan import CachePlan
from pagejax.runtime.device.setup.draft import DraftPlan, plan_draft, share_pages
from pagejax.runtime.device.setup.mesh import make_mesh
from pagejax.runtime.device.setup.target import Target, choose_target
from pagejax.runtime.device.weights import by_name, bytes_to_place
from pagejax.runtime.values.options import EngineOptions


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Blueprint:
    """The choices that the files beside this one make, and the shapes of the state that follow from them."""

    options: EngineOptions
    target: Target
    model: BoundModel
    step_form: StepForm
    bank: BankForm | None  # with enable_lora
    batch: sizing.BatchSizes
    cache: CachePlan
    pool: memory.Pool
    num_states: int  # rows of recurrent state on each rank
    vocab_size: int  # of the logits
    draft: "Blueprint | None" = None
    is_draft: bool = False

    @property
    def max_logprobs(self) -> int:
        wanted = self.options.max_logprobs
        return self.vocab_size if wanted == -1 else min(wanted, self.vocab_size)

    @property
    def table_width(self) -> int:
        """The entries in a slot's row of the page table, for each part of a page."""
        return self.cache.pages_for(self.pool.max_model_len)

    @functools.cached_property
    def abstract_state(self) -> StepState:
        on_each_rank, batch = self.target.on_each_rank, self.batch
        hidden_size = self.model.source.shape.hidden_size
        return StepState(
            caches=self.cache.abstract(self.pool.num_pages, self.num_states),
            page_table=on_each_rank((batch.max_num_seqs, len(self.cache.pages.windows) * self.table_width)),
            last_tokens=on_each_rank((batch.max_num_seqs,)),
            hidden=on_each_rank((batch.max_num_batched_tokens, hidden_size), self.target.dtype),
        )

    @property
    def abstract_tables(self) -> TokenTables:
        shape = (self.batch.max_num_seqs, self.vocab_size)
        return TokenTables(self.target.on_each_rank(shape), self.target.on_each_rank(shape, jnp.float32))

    def summary(self) -> str:
        target, pool, forms = self.target, self.pool, quantized_in(self.model.abstract_params)
        dtype = target.dtype.name + (f" with {main_kind(forms)} weights" if forms else "")
        state_gb = self.num_states * self.cache.state_bytes / memory.GB
        return (
            f"{self.options.model}: {dtype} on {target.num_ranks} x {target.num_shards} "
            f"{target.platform}, {'interpreted ' * target.interpret}{target.backend} attention, "
            f"max_model_len {pool.max_model_len}, {pool.num_pages} pages of {self.cache.page_size} tokens "
            f"a rank ({pool.num_pages * self.cache.page_bytes / memory.GB:.2f} GB a device)"
            + f", {self.num_states} recurrent states ({state_gb:.2f} GB)" * bool(self.num_states)
            + f", drafts from {self.options.speculation.model}" * bool(self.draft)
        )


def should_fuse(options: EngineOptions, platform: str, model: BoundModel) -> bool:
    """Fusing saves launches, but copies weights that the engine could have shared with a trainer.

    Launches count on a GPU, and on a CPU once the weights are quantised, which a trainer's never are.
    """
    if options.fuse_weights is not None:
        return options.fuse_weights
    pays = {"gpu": not options.may_share_weights, "cpu": bool(quantized_in(model.abstract_params))}
    return pays.get(platform, False) and can_fuse(model.module(model.abstract_params))


def describe_module(module: CausalLM, options: EngineOptions) -> ModelSource:
    for name in ("hf_overrides", "revision", *["download_dir"] * (options.speculation.model is None)):
        if getattr(options, name) is not None:
            raise ValueError(f"{name} has no effect on a module. Give it to open_model instead.")
    if options.enable_lora and nnx.to_flat_state(nnx.state(module, nnx.LoRAParam)):
        raise ValueError(
            "With enable_lora, the module is the base and may have no adapter. "
            "Start from with_lora(module, None), and give the adapter to update_lora."
        )
    source = source_of(module, options.hf_config_path)
    if source.folder == NO_FOLDER and not (options.tokenizer or options.skip_tokenizer_init):
        raise ValueError(
            "This module was not loaded from files, so it has no tokenizer. "
            "Give tokenizer, hf_config_path or skip_tokenizer_init."
        )
    return source


def _check_experts(options: EngineOptions, source: ModelSource, cache: CachePlan) -> None:
    if not source.shape.num_experts:
        raise ValueError("enable_return_routed_experts needs a mixture of experts, and this model is none.")
    if cache.pages.windows[0] and options.enable_prefix_caching:
        raise ValueError(
            "All layers of this model have a window, so a cached prefix lacks its first tokens' experts. "
            "With enable_return_routed_experts, turn enable_prefix_caching off."
        )


def draw_up(
    options: EngineOptions,
    devices: Sequence[Any] | None = None,
    memory_bytes: int | None = None,
    params: Params | None = None,
    source: ModelSource | None = None,
) -> Blueprint:
    """Resolves the options for some devices. These may be compile-only ones, given their `memory_bytes`."""
    check_name(options.quantization)
    source = source or open_model(
        options.model,
        load_format=options.load_format,
        weights=params is None,
        config=options.hf_config_path,
        overrides=options.hf_overrides,
        revision=options.revision,
        download_dir=options.download_dir,
    )
    if params is not None:
        source = source.with_forms_of(by_name(params))
    if options.num_speculative_tokens and not source.shape.generates:
        raise ValueError("Speculation has no effect on a model that generates no text. Leave it out.")
    wanted_len = sizing.wanted_model_len(options, source.shape)
    source = source.with_context(wanted_len)
    target = choose_target(options, make_mesh(options, devices), source.dtype)
    model = source.bind(target.mesh, target.dtype, options.enable_expert_parallel, options.quantization)
    step_form = StepForm(model, fuse=should_fuse(options, target.platform, model))
    module = step_form.module(step_form.abstract)
    slots = options.max_loras, options.max_lora_rank, options.lora_target_modules
    lora_dtype = target.dtype if options.lora_dtype == "auto" else jnp.dtype(options.lora_dtype)
    bank = BankForm(model, step_form, lora_dtype, *slots) if options.enable_lora else None
    batch = sizing.batch_sizes(options, target, wanted_len, module)
    draft = plan_draft(options, target, source.shape, batch, wanted_len)

    limit, in_use = (memory_bytes, 0) if memory_bytes else memory.device_memory(target.mesh)
    taken = {
        "other arrays": in_use,
        "weights": bytes_to_place(model.abstract_params, params, step_form),
        "adapter slots": bank.shard_bytes if bank else 0,
        "the draft model": draft.num_bytes if draft else 0,
        "activations": memory.activation_bytes(options, source.shape, batch.buckets[-1], target.dtype),
        "a dequantised weight": memory.dequantized_bytes(module.params),
    }
    budget = memory.Budget(options, target.platform, limit, taken)
    cache = CachePlan(
        module.layer_caches, target, module.layout, batch.page_size, wanted_len, budget.pages_wanted
    )
    states.check_options(options, cache)
    if options.enable_return_routed_experts:
        _check_experts(options, source, cache)
    if draft:
        share_pages(cache, draft)
    num_seqs, num_states = states.size_states(budget, cache, batch.max_num_seqs)
    batch = sizing.resized(batch, options, target, num_seqs, len(cache.pages.windows))
    budget = dataclasses.replace(budget, taken=taken | {"recurrent states": num_states * cache.state_bytes})
    pool = memory.size_pool(budget, cache, batch, wanted_len)
    blueprint = Blueprint(
        options=options,
        target=target,
        model=model,
        step_form=step_form,
        bank=bank,
        batch=batch,
        cache=cache,
        pool=pool,
        num_states=num_states,
        vocab_size=source.shape.vocab_size,
    )
    return dataclasses.replace(blueprint, draft=_of_draft(blueprint, draft)) if draft else blueprint


def _of_draft(own: Blueprint, draft: DraftPlan) -> Blueprint:
    """Its logits are over the model's vocabulary, so that both draw with the same random numbers."""
    num_ids = own.pool.num_pages * len(own.cache.pages.windows)
    return dataclasses.replace(
        own,
        model=draft.model,
        step_form=draft.step_form,
        bank=None,
        batch=draft.batch,
        cache=draft.cache,
        pool=memory.Pool(num_ids, 0, min(own.pool.max_model_len, draft.max_model_len)),
        is_draft=True,
    )
