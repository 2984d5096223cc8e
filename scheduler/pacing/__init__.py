"""When prefills run and how much of them: what a step costs, the latency promise, and aligned ranks."""
