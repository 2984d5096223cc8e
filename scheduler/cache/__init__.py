"""Which request holds which page and state, the prefix cache, and its tier in host memory."""
