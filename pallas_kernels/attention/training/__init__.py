"""Differentiable attention over whole sequences, in memory that is linear in their length."""
