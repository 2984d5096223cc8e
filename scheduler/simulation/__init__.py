"""The real scheduler against a formula in place of the model, and workloads to feed it."""
