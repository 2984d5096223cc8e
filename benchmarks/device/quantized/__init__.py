"""The parts that time quantised weights."""
