"""Requests for the last token's hidden state or scores, in place of text, and what they give."""

import dataclasses
from typing import Literal, NamedTuple

import numpy as np

from pagejax.errors import InvalidRequestError, check_bool, check_int, refuse


@dataclasses.dataclass(kw_only=True)
class PoolingParams:
    """Takes the place of `SamplingParams`.

    Attributes:
      task: "embed" or "classify". `LLM.embed` and `LLM.classify` set it.
      use_activation: scale an embedding to length 1, or turn scores into probabilities.
      dimensions: keep only the start of an embedding, for a model that was trained for that.
    """

    task: Literal["embed", "classify"] | None = None
    use_activation: bool | None = True
    dimensions: int | None = None


@dataclasses.dataclass(slots=True)
class EmbeddingOutput:
    embedding: list[float]


@dataclasses.dataclass(slots=True)
class ClassificationOutput:
    probs: list[float]  # the logits again for a regression, or without `use_activation`
    logits: list[float]


PooledOutput = EmbeddingOutput | ClassificationOutput


class Pooling(NamedTuple):
    """Checked `PoolingParams`."""

    is_score: bool
    activation: Literal["unit", "softmax", "sigmoid"] | None
    dimensions: int | None = None

    def output(self, values: np.ndarray) -> PooledOutput:
        raw = done = values[: self.dimensions].astype(np.float64)
        if self.activation == "unit":
            done = raw / max(float(np.linalg.norm(raw)), 1e-12)
        elif self.activation:
            done = np.exp(
                raw - (np.logaddexp.reduce(raw) if self.activation == "softmax" else np.logaddexp(raw, 0))
            )
        floats = done.astype(np.float32).tolist()
        return ClassificationOutput(floats, raw.tolist()) if self.is_score else EmbeddingOutput(floats)


class Heads(NamedTuple):
    """What a model can give."""

    generates: bool = True
    hidden_size: int = 0
    labels: tuple[str, ...] = ()  # of its score head
    problem_type: str | None = None  # as in config.json
    pad_token_id: int | None = None
    why_no_embeddings: str | None = None

    def pooling(self, params: object) -> Pooling | None:
        """None for a request that generates. Refuses what this model cannot do."""
        if not isinstance(params, PoolingParams):
            if not self.generates:
                fitting = "classify (/classify)" if self.labels else "embed (/v1/embeddings)"
                raise InvalidRequestError(
                    f"This model has no head to generate text with. It can {fitting}.", "model"
                )
            return None
        is_activated = params.use_activation is None or check_bool("use_activation", params.use_activation)
        if params.task == "embed":
            if self.why_no_embeddings:
                raise InvalidRequestError(self.why_no_embeddings, "model")
            width = self.hidden_size if params.dimensions is None else params.dimensions
            return Pooling(
                False, "unit" if is_activated else None, check_int("dimensions", width, 1, self.hidden_size)
            )
        if params.task != "classify":
            refuse("task", "'embed' or 'classify'", params.task)
        if not self.labels:
            message = (
                "To classify, a model needs a score head, as a ForSequenceClassification checkpoint has."
            )
            raise InvalidRequestError(message, "model")
        if params.dimensions is not None:
            raise InvalidRequestError("dimensions is for embeddings. Leave it out.", "dimensions")
        if not is_activated or self.problem_type == "regression":
            return Pooling(True, None)
        are_exclusive = len(self.labels) > 1 and self.problem_type != "multi_label_classification"
        return Pooling(True, "softmax" if are_exclusive else "sigmoid")

    def scored_part(self, token_ids: list[int]) -> list[int]:
        """transformers scores the last token that is not `pad_token_id`, or else the first."""
        end = len(token_ids)
        while end > 1 and token_ids[end - 1] == self.pad_token_id:
            end -= 1
        return token_ids[:end]
