"""Layers that keep a state of fixed size for each sequence, over a ragged batch."""
