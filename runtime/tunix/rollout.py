"""An `LLM` behind Tunix's rollout interface."""

import contextlib
import itertools
import os
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from tunix.rl import common, utils
from tunix.rl.rollout.base_rollout import BaseRollout, RolloutConfig, RolloutOutput

from pagejax.models.causal_lm import flatten
from pagejax.runtime.llm import LLM
from pagejax.runtime.tunix import weights
from pagejax.runtime.values.outputs import Logprobs, RequestOutput
from pagejax.runtime.values.sampling_params import SamplingParams

_MEMORY_SHARE = 0.5  # Tunix makes its optimiser after the rollout
_PROBE_TOKENS = 48
_PROBE_TOLERANCE = 0.1  # of the mean logprob difference; above what bfloat16 explains


class PagejaxRollout(BaseRollout):  # type: ignore[misc]
    """`ClusterConfig(rollout_engine=functools.partial(PagejaxRollout, model="Qwen/Qwen3-0.6B"), ...)`

    Args:
      model: the hub id or folder of the actor's checkpoint. Only its config is read.
      check_actor: warn at the start if the actor and the engine give a text different logprobs.
      **options: the engine options of docs/options.md. Tunix gives the other arguments.
    """

    def __init__(
        self,
        *,
        rollout_actor: nnx.Module,
        tokenizer: Any,
        mesh: jax.sharding.Mesh,
        rollout_config: RolloutConfig,
        model: str | os.PathLike[str],
        check_actor: bool = True,
        **options: Any,
    ) -> None:
        self._actor, self._tokenizer, self._config = rollout_actor, tokenizer, rollout_config
        self._sample_numbers = itertools.count()
        lora, base = nnx.state(rollout_actor, nnx.LoRAParam, nnx.Param)
        defaults = _engine_options(rollout_config)
        if "num_pages" not in options:
            defaults["gpu_memory_utilization"] = _MEMORY_SHARE
        if lora:
            factors = flatten(weights.adapter(rollout_actor, lora))
            rank = max(array.shape[1] for name, array in factors.items() if name.endswith("lora_a"))
            defaults |= {"enable_lora": True, "max_lora_rank": rank}
        self.llm = LLM(
            model,
            params=weights.base_params(rollout_actor, base),
            mesh=None if mesh.empty else mesh,
            skip_tokenizer_init=True,
            logprobs_mode="processed_logprobs",  # Tunix's losses divide the logits by the temperature
            **defaults | options,
        )
        self._policy = self.llm.update_lora("policy", weights.adapter(rollout_actor, lora)) if lora else None
        if check_actor:
            self._compare_with_actor()

    def generate(self, prompts: list[str], rollout_config: RolloutConfig, **sampling: Any) -> RolloutOutput:
        """`tokens` end with the EOS, and `text` does not. Keywords are further fields of `SamplingParams`."""
        config, prompt_ids = rollout_config, list(map(self._encode, prompts))
        fields: dict[str, Any] = {
            "temperature": config.temperature,
            "top_p": 1.0 if config.top_p is None else config.top_p,
            "top_k": config.top_k or 0,
            "max_tokens": config.max_tokens_to_generate,
            "stop_token_ids": config.eos_tokens or [self.eos_id()],
            "ignore_eos": True,  # the checkpoint's
            "logprobs": 0 if config.return_logprobs else None,
        }
        seed = SamplingParams(seed=config.seed).seed
        seeds: list[dict[str, Any]] = [{"seed": self._next_seed(seed)} for _ in prompts]
        params = [SamplingParams(**fields | own | sampling) for own in seeds]
        samples = [output.outputs[0] for output in self._run(prompt_ids, params)]

        longest = max(map(len, prompt_ids))
        width = (
            config.max_prompt_length
            if longest <= config.max_prompt_length
            else 1 << (longest - 1).bit_length()
        )
        padded = [[self.pad_id()] * (width - len(ids)) + ids for ids in prompt_ids]
        logprobs = [_own_logprobs(s.logprobs, s.token_ids) for s in samples if s.logprobs is not None]
        return RolloutOutput(
            text=[
                self._tokenizer.decode(s.token_ids[: -1 if s.finish_reason == "stop" else None])
                for s in samples
            ],
            logits=None,
            tokens=[np.array(sample.token_ids, np.int32) for sample in samples],
            left_padded_prompt_tokens=np.array(padded, np.int32),
            logprobs=logprobs or None,
        )

    def get_per_token_logps(self, prompt_tokens: jax.Array, completion_tokens: jax.Array) -> jax.Array:
        """float32 [batch, completion length] at the training temperature, and 0 for padding."""
        tokens = np.concatenate([prompt_tokens, completion_tokens], axis=1)
        is_live = tokens != self.pad_id()
        params = SamplingParams(temperature=self._config.temperature, max_tokens=0, prompt_logprobs=0)
        outputs = self._run([row[live].tolist() for row, live in zip(tokens, is_live, strict=True)], params)
        logprobs = np.zeros(tokens.shape, np.float32)
        for row, live, output in zip(logprobs, is_live, outputs, strict=True):
            row[live] = _own_logprobs(output.prompt_logprobs or [], output.prompt_token_ids)
        return jnp.asarray(logprobs[:, prompt_tokens.shape[1] :])

    def update_params(self, params: weights.State, filter_types: Any = None) -> None:
        """Takes the actor's weights, or its adapters alone. Open requests compute their KV again."""
        if not params:
            raise ValueError("PagejaxRollout got no weights. It cannot go with Tunix's offload_to_cpu.")
        lora, base = nnx.filter_state(params, nnx.LoRAParam, nnx.Param)
        with jax.transfer_guard("allow"):  # Tunix forbids transfers here on a CPU, where they cost nothing
            if base:
                self.llm.update_params(weights.base_params(self._actor, base))
            if lora:
                self._policy = self.llm.update_lora("policy", weights.adapter(self._actor, lora))

    def pad_id(self) -> int:
        return int(self._tokenizer.pad_id())

    def eos_id(self) -> int:
        return int(self._tokenizer.eos_id())

    def model(self) -> None:
        """None tells Tunix that no weights are shared, so that it sends them after each step."""

    def _run(self, prompts: list[list[int]], params: Any) -> list[RequestOutput]:
        outputs = self.llm.generate(prompts, params, use_tqdm=False, lora_request=self._policy)
        for sample in (output.outputs[0] for output in outputs):
            if sample.finish_reason == "error":  # Tunix has no way to leave a sample out
                raise RuntimeError(f"A rollout failed: {sample.stop_reason}")
        return outputs

    def _encode(self, prompt: str) -> list[int]:
        """As Tunix's own sampler does."""
        start = [bos] if (bos := self._tokenizer.bos_id()) else []
        token_ids = list(self._tokenizer.dedup_bos_ids(start + list(self._tokenizer.encode(prompt))))
        if self.pad_id() in token_ids:
            warnings.warn(
                "A prompt holds the pad token, which Tunix's trainer leaves out wherever it stands, so it "
                "trains on another text than was sampled. Give the tokenizer a pad_token of its own.",
                stacklevel=1,
            )
        return token_ids

    def _next_seed(self, seed: int | None) -> int | None:
        """Tunix repeats a prompt for each sample, and gives every call the same seed."""
        if seed is None:
            return None
        entropy = [seed % 2**64, next(self._sample_numbers)]
        return int(np.random.SeedSequence(entropy).generate_state(1, np.uint64)[0])

    def _compare_with_actor(self) -> None:
        """A difference would leave every update off-policy, and nothing else would show it."""
        config, pad_id = self._config, self.pad_id()
        graph, state = nnx.split(self._actor)
        mesh = utils.get_pytree_mesh_info(state)
        start, length = int(pad_id == 0), min(_PROBE_TOKENS, config.max_tokens_to_generate)
        params = SamplingParams(max_tokens=length, ignore_eos=True, seed=0, bad_words=[[pad_id]])
        # In the shapes of training, which the actor's attention may demand.
        prompts = np.full((mesh.size if mesh else 1, config.max_prompt_length), pad_id, np.int32)
        completions = np.full((len(prompts), config.max_tokens_to_generate), pad_id, np.int32)
        prompts[:, -1], completions[:, :length] = start, self._run([[start]], params)[0].outputs[0].token_ids
        with mesh or contextlib.nullcontext():
            theirs = common.compute_per_token_logps(
                graph, state, prompts, completions, pad_id, self.eos_id(), temperature=config.temperature
            )
        ours = self.get_per_token_logps(jnp.asarray(prompts[:1]), jnp.asarray(completions[:1]))
        difference = np.abs(np.asarray(ours) - np.asarray(theirs[:1]))[0, :length].mean()
        if not difference <= _PROBE_TOLERANCE:
            warnings.warn(
                f"The actor's logprobs differ from the engine's by {difference:.2f} a token, so it is not "
                "the model that config.json describes. Tunix's Llama 3 and Qwen3, for one, always rotate "
                "with rope_theta=1e6 and no scaling. Match it with hf_overrides, or train a TunixActor.",
                stacklevel=1,
            )


def _engine_options(config: RolloutConfig) -> dict[str, Any]:
    sizes = {name: getattr(config, name) for name in ("tensor_parallel_size", "data_parallel_size")}
    options = {name: size for name, size in sizes.items() if size != -1}
    if config.expert_parallel_size > 1:
        raise ValueError("Give PagejaxRollout enable_expert_parallel=True in place of expert_parallel_size.")
    return options if config.data_type is None else options | {"dtype": jnp.dtype(config.data_type).name}


def _own_logprobs(rows: list[Logprobs | None] | list[Logprobs], token_ids: list[int]) -> np.ndarray:
    own = [row[token].logprob if row else 0.0 for row, token in zip(rows, token_ids, strict=True)]
    return np.array(own, np.float32)
