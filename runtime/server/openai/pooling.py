"""/v1/embeddings, and /classify in vLLM's shape."""

import abc
import base64

import numpy as np

from pagejax.runtime.server.openai.prompts import tokenized, truncation
from pagejax.runtime.server.openai.schemas import EmbeddingRequest, PoolingRequest
from pagejax.runtime.server.served_model import ServedModel
from pagejax.runtime.server.wire.generation import Exchange, check_count, fields_renamed
from pagejax.runtime.server.wire.schema import Json
from pagejax.runtime.values.pooling import ClassificationOutput, EmbeddingOutput, PoolingParams


class _PoolingAnswer(Exchange):
    work = "Pooling"

    def __init__(self, model: ServedModel, body: PoolingRequest, params: PoolingParams, prefix: str) -> None:
        super().__init__(model, body)
        # More might get a 429 for ever.
        check_count("input", len(body.input), model.options.max_waiting_requests, "prompts")
        kept = truncation(model, body.truncate_prompt_tokens, body.truncation_side, 0)
        with fields_renamed({"prompt": "input"}):
            prompts = tokenized(model, "input", body.input, body.add_special_tokens, kept)
            requests = {index: self._prepare(index, token_ids, params) for index, token_ids in prompts}
        self.requests = [requests[index] for index in range(len(requests))]
        self._id = f"{prefix}-{body.request_id}"

    def whole(self) -> Json:
        outputs = sorted(self._outputs.items())
        num_tokens = sum(len(output.prompt_token_ids) for _, output in outputs)
        return {
            "id": self._id,
            "object": "list",
            "created": self.created,
            "model": self.model_name,
            "data": [{"index": index} | self._entry(output.pooled) for index, output in outputs],
            "usage": {"prompt_tokens": num_tokens, "total_tokens": num_tokens},
        }

    @abc.abstractmethod
    def _entry(self, output: object) -> Json: ...


class EmbeddingAnswer(_PoolingAnswer):
    body: EmbeddingRequest

    def __init__(self, model: ServedModel, body: EmbeddingRequest) -> None:
        params = PoolingParams(task="embed", use_activation=body.use_activation, dimensions=body.dimensions)
        super().__init__(model, body, params, "embd")

    def _entry(self, output: object) -> Json:
        assert isinstance(output, EmbeddingOutput)
        if self.body.encoding_format == "float":
            return {"object": "embedding", "embedding": output.embedding}
        packed = base64.b64encode(np.array(output.embedding, "<f4").tobytes())
        return {"object": "embedding", "embedding": packed.decode()}


class ClassifyAnswer(_PoolingAnswer):
    def __init__(self, model: ServedModel, body: PoolingRequest) -> None:
        params = PoolingParams(task="classify", use_activation=body.use_activation)
        super().__init__(model, body, params, "classify")

    def _entry(self, output: object) -> Json:
        assert isinstance(output, ClassificationOutput)
        labels = self.model.facts.heads.labels
        label = labels[np.argmax(output.logits)]
        return {"label": label, "probs": output.probs, "logits": output.logits, "num_classes": len(labels)}
