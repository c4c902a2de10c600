"""Graphs: what to compute."""
