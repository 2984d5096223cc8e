"""LoRA: adapters on a module, their PEFT folders, and the bank of them that a step reads."""
