"""Searches for the schedules that a model scores highest."""
