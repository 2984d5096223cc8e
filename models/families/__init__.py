"""The built-in families. A new one is a file in this folder and an entry in this table.

Each file says how the family's config.json describes the one decoder, and what its tensors are called.
"""

from pagejax.models.families.deepseek_v3 import DEEPSEEK_V3, KIMI_K2, KIMI_K2_WITH_VISION
from pagejax.models.families.gemma2 import GEMMA2
from pagejax.models.families.gemma3 import GEMMA3, GEMMA3_WITH_VISION
from pagejax.models.families.gemma4 import GEMMA4, GEMMA4_VARIANTS
from pagejax.models.families.glm4_moe import GLM4_MOE
from pagejax.models.families.gpt2 import GPT2
from pagejax.models.families.gpt_oss import GPT_OSS
from pagejax.models.families.llama import LLAMA
from pagejax.models.families.ministral3 import MINISTRAL3, MISTRAL3_WITH_VISION
from pagejax.models.families.mistral import MINISTRAL, MISTRAL
from pagejax.models.families.mixtral import MIXTRAL
from pagejax.models.families.olmo3 import OLMO3
from pagejax.models.families.phi3 import PHI3
from pagejax.models.families.qwen2 import QWEN2
from pagejax.models.families.qwen3 import QWEN3
from pagejax.models.families.qwen3_5 import QWEN3_5
from pagejax.models.families.qwen3_moe import QWEN3_MOE
from pagejax.models.families.qwen3_next import QWEN3_NEXT
from pagejax.models.families.smollm3 import SMOLLM3

FAMILIES = (
    LLAMA,
    MISTRAL,
    MINISTRAL,
    MIXTRAL,
    QWEN2,
    QWEN3,
    QWEN3_MOE,
    QWEN3_NEXT,
    *QWEN3_5,
    GEMMA2,
    GEMMA3,
    GEMMA3_WITH_VISION,
    GEMMA4,
    *GEMMA4_VARIANTS,
    GPT2,
    GPT_OSS,
    DEEPSEEK_V3,
    KIMI_K2,
    KIMI_K2_WITH_VISION,
    GLM4_MOE,
    PHI3,
    OLMO3,
    SMOLLM3,
    MINISTRAL3,
    MISTRAL3_WITH_VISION,
)
