"""/tokenize, /detokenize and /tokenizer_info, in vLLM's shapes."""

from pydantic_core import to_jsonable_python

from pagejax.errors import ContextLengthError, InvalidRequestError, check_int
from pagejax.runtime.server.openai.chat import as_chat
from pagejax.runtime.server.openai.schemas import DetokenizeRequest, TemplateFields, TokenizeRequest
from pagejax.runtime.server.served_model import ServedModel
from pagejax.runtime.server.wire.schema import Json


def tokenize(model: ServedModel, body: TokenizeRequest) -> Json:
    model.check_name(body.model)
    tokenizer, limit = model.tokenizer_for("prompt"), model.options.max_tokenize_tokens
    if (body.prompt is None) == (body.messages is None):
        raise InvalidRequestError("Give either prompt or messages.", "prompt")
    try:
        if body.prompt is None:
            tokens = model.chat_format.prepare(as_chat(body), limit).token_ids
        elif unused := sorted(body.model_fields_set & TemplateFields.model_fields.keys()):
            raise InvalidRequestError(f"{unused[0]} goes with messages, not with prompt.", unused[0])
        else:
            tokens = tokenizer.encode(body.prompt, body.add_special_tokens is not False, max_tokens=limit)
    except ContextLengthError:
        raise _too_many("messages" if body.prompt is None else "prompt", limit) from None
    return {
        "count": len(tokens),
        "max_model_len": model.facts.max_model_len,
        "tokens": tokens,
        "token_strs": list(map(tokenizer.backend.id_to_token, tokens)) if body.return_token_strs else None,
    }


def detokenize(model: ServedModel, body: DetokenizeRequest) -> Json:
    model.check_name(body.model)
    tokenizer, limit = model.tokenizer_for("tokens"), model.options.max_tokenize_tokens
    if limit is not None and len(body.tokens) > limit:
        raise _too_many("tokens", limit)
    for token in (min(body.tokens, default=0), max(body.tokens, default=0)):
        check_int("tokens", token, 0, max(model.facts.vocab_size, tokenizer.num_ids) - 1)
    return {"prompt": tokenizer.decode(body.tokens)}


def tokenizer_info(model: ServedModel) -> Json:
    settings = model.tokenizer_for("/tokenizer_info").settings
    return dict(to_jsonable_python(settings, fallback=str)) | {
        "chat_template": model.chat_format.template or None
    }


def _too_many(field: str, limit: int | None) -> InvalidRequestError:
    return InvalidRequestError(f"{field} has more than {limit} tokens, this server's limit.", field)
