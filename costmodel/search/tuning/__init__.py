"""Measuring: the tuning loop, collecting training data, and their logs."""
