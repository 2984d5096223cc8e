"""/tokenize and /detokenize, in vLLM's shapes."""

from pagejax.errors import InvalidRequestError, check_int
from pagejax.runtime.server.openai.answer import Json, ServedModel
from pagejax.runtime.server.openai.chat import render_prompt
from pagejax.runtime.server.openai.logprobs import token_text
from pagejax.runtime.server.openai.schemas import DetokenizeRequest, TemplateFields, TokenizeRequest


def tokenize(model: ServedModel, body: TokenizeRequest) -> Json:
    model.check_name(body)
    if body.messages is not None and body.prompt is None:
        text = render_prompt(model, body.messages, body.tools, body)
    elif body.prompt is not None and body.messages is None:
        text = body.prompt
        if unused := sorted(body.model_fields_set & TemplateFields.model_fields.keys()):
            raise InvalidRequestError(f"{unused[0]} goes with messages, not with prompt.", unused[0])
    else:
        raise InvalidRequestError("Give either prompt or messages.", "prompt")
    tokenizer = model.tokenizer_for("prompt")
    add_special = body.messages is None if body.add_special_tokens is None else body.add_special_tokens
    tokens = tokenizer.encode(text, add_special_tokens=add_special)
    texts = [token_text(tokenizer.token_bytes(t)) for t in tokens] if body.return_token_strs else None
    return {
        "count": len(tokens),
        "max_model_len": model.engine.max_model_len,
        "tokens": tokens,
        "token_strs": texts,
    }


def detokenize(model: ServedModel, body: DetokenizeRequest) -> Json:
    model.check_name(body)
    for token in (min(body.tokens, default=0), max(body.tokens, default=0)):
        check_int("tokens", token, 0, model.engine.vocab_size - 1)
    return {"prompt": model.tokenizer_for("tokens").decode(body.tokens)}
