"""The engine and what sits on it. Import the public names from `pagejax`."""
