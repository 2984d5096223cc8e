"""The differentiable forward over a [batch, length] rectangle of tokens, for training and scoring."""
