"""`pagejax bench`: its flags, its client and its report."""
