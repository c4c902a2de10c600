"""Experiments: a config, the independent jobs that it makes, and their results as JSON, CSV and HTML."""
