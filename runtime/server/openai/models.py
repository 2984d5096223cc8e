"""An entry of /v1/models, with the keys that vLLM adds to OpenAI's."""

from pagejax.runtime.server.served_model import ServedModel
from pagejax.runtime.server.wire.schema import Json

_ALLOWED = ("sampling", "logprobs", "view")
_NOT_ALLOWED = ("create_engine", "search_indices", "fine_tuning")


def model_card(model: ServedModel, name: str, created: int) -> Json:
    adapter = model.adapters.get(name)
    permission = {
        "id": f"modelperm-{name}",
        "object": "model_permission",
        "created": created,
        **{f"allow_{action}": action in _ALLOWED for action in _ALLOWED + _NOT_ALLOWED},
        "organization": "*",
        "group": None,
        "is_blocking": False,
    }
    return {
        "id": name,
        "object": "model",
        "created": created,
        "owned_by": "pagejax",
        "root": adapter.lora_path if adapter else model.facts.options.model,
        "parent": adapter and (adapter.base_model_name or model.name),
        "max_model_len": model.facts.max_model_len,
        "permission": [permission],
    }
