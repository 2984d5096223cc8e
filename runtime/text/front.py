"""The text's side of an engine. It needs no JAX and no step loop, so it can live in another process."""

from pagejax.runtime.text.grammar import GrammarCompiler
from pagejax.runtime.text.intake import Intake, Limits
from pagejax.runtime.text.output_builder import OutputBuilder
from pagejax.runtime.text.tokenizer import Tokenizer
from pagejax.runtime.values.facts import EngineFacts
from pagejax.scheduler import Router


class Front:
    """Prompts become requests in `intake`, and the step loop's updates become outputs in `outputs`."""

    def __init__(self, facts: EngineFacts, router: Router | None = None) -> None:
        self.facts = facts
        self.tokenizer = None if facts.tokenizer is None else Tokenizer(facts.tokenizer)
        eos = {*facts.eos_token_ids, self.tokenizer.eos_token_id if self.tokenizer else None}
        eos_token_ids = frozenset(token for token in eos if token is not None and token < facts.vocab_size)
        self.grammars = GrammarCompiler(self.tokenizer, facts.vocab_size, eos_token_ids)
        limits = Limits(
            facts.vocab_size,
            facts.max_model_len,
            eos_token_ids,
            facts.num_ranks,
            facts.options.scheduling_policy,
            facts.max_logprobs,
            facts.options.enable_lora,
            facts.heads,
        )
        router = router or Router(facts.scheduler, facts.num_ranks)  # only to check requests
        self.intake = Intake(limits, self.tokenizer, self.grammars, router.check)
        self.outputs = OutputBuilder(self.tokenizer)
