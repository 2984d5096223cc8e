"""Offline generation, embedding and scoring."""

import contextlib
import dataclasses
import itertools
import numbers
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, Self

import jax
import numpy as np
from tqdm import tqdm

from pagejax.errors import InvalidRequestError, refuse
from pagejax.models import CausalLM, Params
from pagejax.models.lora.adapters import Adapter
from pagejax.runtime.device import processes
from pagejax.runtime.device.setup.blueprint import describe_module
from pagejax.runtime.device.setup.mesh import devices_and_sizes
from pagejax.runtime.device.weights import AnyParams, as_params
from pagejax.runtime.engine.engine import Engine
from pagejax.runtime.engine.shared import SharedEngine
from pagejax.runtime.text.chat import Chat
from pagejax.runtime.text.intake import Prompt
from pagejax.runtime.text.tokenizer import Tokenizer
from pagejax.runtime.values.engine_args import EngineArgs
from pagejax.runtime.values.lora_request import LoRARequest
from pagejax.runtime.values.messages import PreparedRequest
from pagejax.runtime.values.options import EngineOptions
from pagejax.runtime.values.outputs import PoolingRequestOutput, RequestOutput
from pagejax.runtime.values.pooling import PoolingParams
from pagejax.runtime.values.sampling_params import SamplingParams

Conversation = Sequence[Mapping[str, Any]]


class LLM:
    """Generates for batches of prompts. Any thread may call any method, and concurrent calls share steps.

        llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct")
        outputs = llm.generate(["Hello", "Once upon a time"], SamplingParams(temperature=0, max_tokens=32))

    Args:
      model: a hub id, a Hugging Face folder, an Orbax folder, or a module as it is now.
      params: weights to use instead of the model's own. They are never donated or changed.
      mesh: the devices to run on, under any axis names. By default, those of `params`.
      **options: the engine options of docs/options.md.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | CausalLM,
        *,
        params: AnyParams | None = None,
        mesh: jax.sharding.Mesh | None = None,
        **options: Any,
    ) -> None:
        module = model if isinstance(model, CausalLM) else None
        if module is not None:
            params = module if params is None else params
            model = module.origin.folder if module.origin else type(module).__name__
        params = None if params is None else as_params(params)
        devices, sizes = devices_and_sizes(mesh, params, options)
        checked = EngineOptions.from_keywords(model=model, **options | sizes)
        source = None if module is None else describe_module(module, checked)
        self.engine = Engine(checked, params, devices, source=source)
        self._shared = SharedEngine(self.engine)
        self._request_ids = map(str, itertools.count())

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**vars(engine_args))

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        priority: int | Sequence[int] | None = 0,
        deadline: float | Sequence[float | None] | None = None,
        dp_rank: int | Sequence[int | None] | None = None,
        dp_relax: bool | Sequence[bool | None] | None = True,
        cache_salt: str | Sequence[str | None] | None = None,
        tenant: str | Sequence[str | None] | None = None,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
    ) -> list[RequestOutput]:
        """Returns one output per prompt, in order. All prompts are checked before any runs.

        Every argument after `prompts` takes one value, or one per prompt. `deadline` is in seconds from now.
        """
        batch = _as_batch(prompts)
        arguments = {
            "params": SamplingParams() if sampling_params is None else sampling_params,
            "priority": priority,
            "deadline": deadline,
            "dp_rank": dp_rank,
            "dp_relax": dp_relax,
            "cache_salt": cache_salt,
            "tenant": tenant,
            "lora_request": lora_request,
        }
        columns = {name: _per_prompt(name, value, len(batch)) for name, value in arguments.items()}
        requests = []
        for index, prompt in enumerate(batch):
            own = {name: column[index] for name, column in columns.items()}
            with _naming_prompt(index):
                requests.append(self.engine.prepare_request(next(self._request_ids), prompt, **own))
        if self.engine.is_multi_process:
            self._check_same_in_all_processes(requests)
        num_tokens = 0

        def count(output: RequestOutput) -> None:
            nonlocal num_tokens
            num_tokens += sum(len(sample.token_ids) for sample in output.outputs)
            progress.set_postfix_str(f"{num_tokens} tokens", refresh=False)
            progress.update()

        with tqdm(total=len(requests), desc="Generating", unit="prompt", disable=not use_tqdm) as progress:
            return self._shared.run(requests, count)

    def _check_same_in_all_processes(self, requests: Sequence[PreparedRequest]) -> None:
        """Every process makes the same call, and so derives the same plans without a word between them."""
        if (policy := self.engine.options.scheduling_policy) in ("aging", "deadline"):
            raise ValueError(f"On several hosts, LLM cannot use the policy {policy}: their clocks differ.")
        if self.engine.options.max_inter_token_ms:
            raise ValueError("On several hosts, LLM cannot use max_inter_token_ms: their clocks differ.")
        scheduled = [request.samples[0] for request in requests]
        processes.check_same(
            {
                "the prompts": [request.prompt_token_ids for request in requests],
                "sampling_params": [(request.params, request.pooling) for request in requests],
                "logits_processors": [
                    [getattr(each, "__qualname__", type(each)) for each in r.params.logits_processors or ()]
                    for r in requests
                ],
                "lora_request": [request.lora_request for request in requests],
                "the placement": [
                    (r.priority, r.dp_rank, r.dp_relax, r.cache_salt, r.tenant) for r in scheduled
                ],
            }
        )

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        chat_template: str | None = None,
        documents: Sequence[Mapping[str, Any]] | None = None,
        reasoning_effort: str | None = None,
        **keywords: Any,
    ) -> list[RequestOutput]:
        """Like `generate`, whose keywords it takes, for one conversation or a list of them.

        `add_generation_prompt` is on unless `continue_final_message` is.
        """
        chat_format = self.engine.chat_format(chat_template)
        is_batch = isinstance(messages, Sequence) and messages and isinstance(messages[0], list | tuple)
        conversations: Any = messages if is_batch else [messages]
        chats = []
        for index, own in enumerate(_per_prompt("params", sampling_params, len(conversations))):
            chat = Chat(
                messages=conversations[index],
                tools=tools or (),
                tool_choice=tool_choice,
                parallel_tool_calls=parallel_tool_calls,
                documents=documents or (),
                reasoning_effort=reasoning_effort,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                chat_template_kwargs=chat_template_kwargs,
            )
            with _naming_prompt(index):
                prepared = chat_format.prepare(chat, self.engine.max_model_len)
                chats.append(prepared.bind(SamplingParams() if own is None else own))
        outputs = self.generate([each.prompt for each in chats], [each.params for each in chats], **keywords)
        for output, bound in zip(outputs, chats, strict=True):
            for sample in output.outputs:
                bound.read_whole(sample)
        return outputs

    def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        **keywords: Any,
    ) -> list[PoolingRequestOutput]:
        """Each prompt's last hidden state, in `outputs.embedding`. It takes the keywords of `generate`."""
        return self._pool("embed", prompts, pooling_params, keywords)

    def classify(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        **keywords: Any,
    ) -> list[PoolingRequestOutput]:
        """Like `embed`, for a model with a score head: `outputs.logits`, and `outputs.probs` from them."""
        return self._pool("classify", prompts, pooling_params, keywords)

    def _pool(
        self, task: Literal["embed", "classify"], prompts: Any, params: Any, keywords: dict[str, Any]
    ) -> list[PoolingRequestOutput]:
        batch = _as_batch(prompts)
        own: list[Any] = []
        for each in _per_prompt("pooling_params", PoolingParams() if params is None else params, len(batch)):
            if not isinstance(each, PoolingParams) or each.task not in (None, task):
                refuse("pooling_params", f"a PoolingParams for the task {task!r}", each)
            own.append(dataclasses.replace(each, task=task))
        return list(map(PoolingRequestOutput.of, self.generate(batch, own, **keywords)))

    def get_default_sampling_params(self) -> SamplingParams:
        """Those that the model's generation_config.json asks for."""
        return SamplingParams(**self.engine.generation_defaults)

    def get_tokenizer(self) -> Tokenizer:
        return self.engine.get_tokenizer()

    @property
    def params(self) -> Params:
        """The weights: a nested dict of `jax.Array`, the same tree on any mesh."""
        with self._shared.turn() as engine:
            return engine.params

    def update_params(self, params: AnyParams, *, keep_kv: bool = False) -> None:
        """Swaps the weights, resharding and casting them as needed. A wrong key or shape changes nothing.

        `params` may also be a module or its `nnx.state`.
        Other threads' open requests compute their KV again, or with `keep_kv` go on from what they have.
        """
        with self._shared.turn() as engine:
            engine.update_params(params, keep_kv=keep_kv)

    def update_lora(self, lora: LoRARequest | str, adapter: Adapter, *, keep_kv: bool = False) -> LoRARequest:
        """Adds or replaces an adapter from live arrays, and returns the `lora_request` that runs it.

        Args:
          lora: Its request, or just a name.
          adapter: A model with an adapter, or its `nnx.LoRAParam` state. The arrays are copied.
          keep_kv: Its open requests go on from the KV that they have, instead of computing it again.
        """
        with self._shared.turn() as engine:
            return engine.update_lora(lora, adapter, keep_kv=keep_kv)

    def remove_lora(self, lora_int_id: int) -> bool:
        """Forgets an adapter, and frees its id. False if there is none."""
        with self._shared.turn() as engine:
            return engine.remove_lora(lora_int_id)

    def save(
        self,
        directory: str | os.PathLike[str],
        overwrite: bool = False,
        *,
        format: Literal["orbax", "huggingface"] = "orbax",
    ) -> None:
        """Writes the weights, config and tokenizer as a folder. transformers opens the second format."""
        with self._shared.turn() as engine:
            engine.save(directory, overwrite, format=format)

    def reset_prefix_cache(self) -> None:
        with self._shared.turn() as engine:
            engine.reset_prefix_cache()

    def sleep(self, level: int = 1) -> None:
        """Frees the KV cache, and at level 2 the weights too. Other threads' open calls wait."""
        with self._shared.turn() as engine:
            engine.sleep(level)

    def wake_up(self) -> None:
        with self._shared.turn() as engine:
            engine.wake_up()

    def close(self) -> None:
        with self._shared.turn() as engine:
            engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@contextlib.contextmanager
def _naming_prompt(index: int) -> Iterator[None]:
    try:
        yield
    except InvalidRequestError as error:
        raise type(error)(f"Prompt {index}: {error}", error.field) from None


def _as_batch(prompts: Any) -> list[Prompt]:
    if isinstance(prompts, np.ndarray | jax.Array):
        prompts = prompts.tolist()
    if isinstance(prompts, str | Mapping) or not hasattr(prompts, "__iter__"):
        return [prompts]
    batch = list(prompts)
    return [batch] if batch and isinstance(batch[0], numbers.Number) else batch


def _per_prompt(name: str, value: Any, count: int) -> Sequence[Any]:
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        value = value.tolist()
    if isinstance(value, str) or not isinstance(value, Sequence):
        return [value] * count
    if len(value) != count:
        raise InvalidRequestError(f"{name} has {len(value)} values for {count} prompts.", name)
    return value
