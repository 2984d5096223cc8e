"""Which adapter a request runs with."""

import dataclasses
import os

from pagejax.errors import check_bool, check_int, check_text


@dataclasses.dataclass(frozen=True, slots=True)
class LoRARequest:
    """`llm.generate(prompts, lora_request=LoRARequest("sql", 1, "adapters/sql"))`

    Attributes:
      lora_name: For messages, and in the server what clients give as `model`.
      lora_int_id: At least 1. An engine knows an adapter by this, so each needs its own.
      lora_path: A PEFT folder or hub id. Empty for an adapter from `update_lora`.
      base_model_name: What /v1/models gives as its parent.
      load_inplace: Replace the adapter of this id if the path, or the files there, have changed.
    """

    lora_name: str
    lora_int_id: int
    lora_path: str = ""
    base_model_name: str | None = None
    load_inplace: bool = False

    def __post_init__(self) -> None:
        given: object = self.lora_path
        path = os.fspath(given) if isinstance(given, os.PathLike) else given
        check_text("lora_name", self.lora_name)
        object.__setattr__(self, "lora_int_id", check_int("lora_int_id", self.lora_int_id, 1))
        object.__setattr__(self, "lora_path", check_text("lora_path", path))
        check_bool("load_inplace", self.load_inplace)

    @property
    def key(self) -> str:
        """Its name in the scheduler."""
        return str(self.lora_int_id)
