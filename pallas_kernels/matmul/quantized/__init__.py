"""Products with quantised weights: one pytree, one entry point, one reference, and a file per backend."""
