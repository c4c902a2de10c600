"""A loop nest to C."""
