"""/v1/completions."""

from pagejax.errors import InvalidRequestError
from pagejax.runtime.server.openai.answer import Answer, Cursor
from pagejax.runtime.server.openai.logprobs import prompt_logprobs_body
from pagejax.runtime.server.openai.prompts import tokenized
from pagejax.runtime.server.openai.schemas import CompletionRequest
from pagejax.runtime.server.served_model import ServedModel
from pagejax.runtime.server.wire.generation import fields_renamed
from pagejax.runtime.server.wire.schema import Json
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
        sampling: Json = {"logprobs": body.logprobs}
        if body.echo and body.logprobs is not None:
            sampling["prompt_logprobs"] = max(body.logprobs, body.prompt_logprobs or 0)
        names = {"structured_outputs": body.constraint_field}
        with fields_renamed(names if body.prompt_logprobs else names | {"prompt_logprobs": "logprobs"}):
            params = self._params(sampling)
            self._kept = self._truncation(params)
            prompts = tokenized(model, "prompt", body.prompt, body.add_special_tokens, self._kept)
            requests = {i: self._request(i, ids, params, DEFAULT_MAX_TOKENS) for i, ids in prompts}
        self.requests = [requests[index] for index in range(len(requests))]

    def _choice(self, output: RequestOutput, sample: CompletionOutput, cursor: Cursor) -> Json:
        echo = self.body.echo and not cursor.started
        choice: Json = {"text": (self._echo(cursor) if echo else "") + sample.text[cursor.num_characters :]}
        if self.body.logprobs is not None:
            token_ids = sample.token_ids[cursor.num_tokens :]
            rows: list[Logprobs | None] = [*(sample.logprobs or [])[cursor.num_tokens :]]
            if echo:
                cursor.logprobs.align_echo(output.prompt_token_ids, self._echo(cursor))
                token_ids, rows = output.prompt_token_ids + token_ids, (output.prompt_logprobs or []) + rows
            choice["logprobs"] = cursor.logprobs.for_completion(
                token_ids, rows, self._num_top(self.body.logprobs)
            )
        if not self.body.stream:
            choice["prompt_logprobs"] = prompt_logprobs_body(output, self.body.prompt_logprobs)
        choice["prompt_token_ids"] = None
        return choice

    def _echo(self, cursor: Cursor) -> str:
        index, tokenizer = cursor.index // self.body.n, self.model.tokenizer
        if isinstance(prompt := self.body.prompt[index], str) and not self._kept:
            return prompt
        token_ids = self.requests[index].prompt_token_ids
        return tokenizer.decode(token_ids, skip_special_tokens=isinstance(prompt, str)) if tokenizer else ""
