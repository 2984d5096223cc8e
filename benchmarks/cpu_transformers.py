"""transformers as a peer: `generate`, and its continuous batching. Needs `torch`."""

from pathlib import Path

import torch
import transformers

from benchmarks.cpu_workloads import Job

# Its attention is dense over all the tokens of a step, so small steps are its fastest.
CPU_BATCHING = {"page_size": 32, "num_blocks": 1024, "max_batch_tokens": 256}


class Generate:
    """Static batches of requests with like prompt lengths, which wastes the least on padding."""

    def __init__(self, model: transformers.PreTrainedModel, mixed_batch_size: int) -> None:
        model.generation_config.update(do_sample=False, eos_token_id=None, pad_token_id=0)
        self._model = model
        self._mixed_batch_size = mixed_batch_size

    def __call__(self, job: Job) -> list[list[int]]:
        order = sorted(range(len(job.prompts)), key=lambda index: len(job.prompts[index]))
        size = len(order) if len(set(map(len, job.prompts))) == 1 else self._mixed_batch_size
        outputs = {}
        for start in range(0, len(order), size):
            batch = order[start : start + size]
            width = max(len(job.prompts[index]) for index in batch)
            ids = torch.tensor([[-1] * (width - len(job.prompts[i])) + job.prompts[i] for i in batch])
            ids = ids.to(self._model.device)
            with torch.inference_mode():
                tokens = self._model.generate(
                    ids.clamp(min=0),
                    attention_mask=(ids >= 0).long(),
                    max_new_tokens=max(job.new_tokens[index] for index in batch),
                )
            outputs |= dict(zip(batch, tokens[:, width:].tolist(), strict=True))
        return [outputs[index][:count] for index, count in enumerate(job.new_tokens)]


class ContinuousBatching:
    def __init__(self, model: transformers.PreTrainedModel, settings: dict[str, int]) -> None:
        self._model = model
        self._config = transformers.ContinuousBatchingConfig(**settings, allow_block_sharing=False)

    def __call__(self, job: Job) -> list[list[int]]:
        outputs = {}
        with self._model.continuous_batching_context_manager(
            continuous_batching_config=self._config
        ) as manager:
            ids = [
                manager.add_request(prompt, max_new_tokens=count, eos_token_id=-1)
                for prompt, count in zip(job.prompts, job.new_tokens, strict=True)
            ]
            while len(outputs) < len(ids):
                result = manager.get_result(timeout=1)
                if result is None and not manager.is_running():
                    raise RuntimeError("The continuous batching of transformers stopped early.")
                if result is not None and result.is_finished():
                    outputs[result.request_id] = result.generated_tokens
        return [outputs[request_id] for request_id in ids]


def load(folder: Path, threads: int) -> transformers.PreTrainedModel:
    torch.set_num_threads(threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model.generation_config.update(do_sample=False, eos_token_id=None, pad_token_id=0)
    return model
