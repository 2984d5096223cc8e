"""Paged attention: one entry point, one reference, and a folder for each backend."""
