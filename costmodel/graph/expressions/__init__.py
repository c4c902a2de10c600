"""Typed scalar expressions, and what can be proved about them."""
