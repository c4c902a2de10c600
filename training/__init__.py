"""Data sets, splits, losses, the training loop, metrics and experiments."""
