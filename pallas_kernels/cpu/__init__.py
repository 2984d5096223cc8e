"""Matrix products and paged attention for a CPU: C++ that XLA calls from within a program."""
