"""Options, sampling parameters, messages and outputs: plain values that need no JAX and no tokenizer."""
