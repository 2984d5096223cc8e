"""The built-in families. A new one is a file in this folder and an entry in this table.

Each file says how the family's config.json describes the one decoder, and what its tensors are called.
"""

from pagejax.models.families.gemma2 import GEMMA2
from pagejax.models.families.gemma3 import GEMMA3, GEMMA3_WITH_VISION
from pagejax.models.families.gpt2 import GPT2
from pagejax.models.families.llama import LLAMA
from pagejax.models.families.mistral import MINISTRAL, MISTRAL
from pagejax.models.families.mixtral import MIXTRAL
from pagejax.models.families.qwen2 import QWEN2
from pagejax.models.families.qwen3 import QWEN3
from pagejax.models.families.qwen3_moe import QWEN3_MOE

FAMILIES = (
    LLAMA,
    MISTRAL,
    MINISTRAL,
    MIXTRAL,
    QWEN2,
    QWEN3,
    QWEN3_MOE,
    GEMMA2,
    GEMMA3,
    GEMMA3_WITH_VISION,
    GPT2,
)
