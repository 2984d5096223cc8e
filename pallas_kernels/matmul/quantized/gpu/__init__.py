"""Products with quantised weights on NVIDIA GPUs. `choice.py` says which code serves a product."""
