"""Attention in plain XLA, which runs anywhere."""
