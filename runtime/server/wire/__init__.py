"""What every protocol shares: reading a body, running it in the engine, and sending the answer."""
