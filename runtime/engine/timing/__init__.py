"""What the engine's steps really take: a cost model fitted to them, and the latency promise that uses it."""
