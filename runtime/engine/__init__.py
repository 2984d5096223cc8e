"""The step loop, and the engine that joins it to the text."""
