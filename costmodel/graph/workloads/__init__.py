"""Graphs by name: the operator library, users' workloads, and their keys."""
