"""Which request holds which page, the prefix cache, and its tier in host memory."""
