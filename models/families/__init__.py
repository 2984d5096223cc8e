"""A file for each family, which says how its config.json describes the one decoder."""
