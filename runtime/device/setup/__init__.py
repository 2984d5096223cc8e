"""All that is settled before any memory is allocated. Read `blueprint.py` first."""
