"""/v1/completions."""

from pagejax.errors import InvalidRequestError
from pagejax.runtime.server.openai.answer import Answer, Cursor, Json, ServedModel
from pagejax.runtime.server.openai.logprobs import prompt_logprobs_body
from pagejax.runtime.server.openai.schemas import CompletionRequest
from pagejax.runtime.values.outputs import CompletionOutput, Logprobs, RequestOutput

DEFAULT_MAX_TOKENS = 16  # OpenAI's


class CompletionAnswer(Answer):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    body: CompletionRequest

    def __init__(self, model: ServedModel, body: CompletionRequest) -> None:
        super().__init__(model, body, len(body.prompt))
        if body.best_of not in (None, body.n):
            raise InvalidRequestError("best_of is not supported unless it equals n; leave it out.", "best_of")
        sampling: Json = {
            "max_tokens": DEFAULT_MAX_TOKENS if body.max_tokens is None else body.max_tokens,
            "logprobs": body.logprobs,
            "structured_outputs": self._constraint(),
        }
        if body.echo and body.logprobs is not None:
            sampling["prompt_logprobs"] = max(body.logprobs, body.prompt_logprobs or 0)
        self._prepare([self._prompt(p) for p in body.prompt], sampling, {})

    def _prompt(self, prompt: str | list[int]) -> str | list[int]:
        if isinstance(prompt, str) and not self.body.add_special_tokens:
            return self.model.tokenizer_for("prompt").encode(prompt, add_special_tokens=False)
        return prompt

    def _choice(self, output: RequestOutput, sample: CompletionOutput, cursor: Cursor) -> Json:
        echo = self.body.echo and not cursor.started
        choice: Json = {"text": (self._echo(cursor) if echo else "") + sample.text[cursor.num_characters :]}
        if self.body.logprobs is not None:
            token_ids = sample.token_ids[cursor.num_tokens :]
            rows: list[Logprobs | None] = [*(sample.logprobs or [])[cursor.num_tokens :]]
            if echo:
                cursor.logprobs.align_echo(output.prompt_token_ids, self._echo(cursor))
                token_ids, rows = output.prompt_token_ids + token_ids, (output.prompt_logprobs or []) + rows
            choice["logprobs"] = cursor.logprobs.for_completion(token_ids, rows)
        if self.body.prompt_logprobs is not None:
            choice["prompt_logprobs"] = prompt_logprobs_body(output.prompt_logprobs or [])
        return choice

    def _echo(self, cursor: Cursor) -> str:
        prompt, tokenizer = self.body.prompt[cursor.index // self.body.n], self.model.engine.tokenizer
        if isinstance(prompt, str):
            return prompt
        return tokenizer.decode(prompt) if tokenizer else ""
