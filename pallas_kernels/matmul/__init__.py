"""Matrix products: dense, and grouped for a mixture of experts."""
