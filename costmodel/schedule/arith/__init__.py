"""Integers that may be unknown: registers of a tape for a sketch, and vectors for a family."""
