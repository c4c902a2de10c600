"""The `analytic` set: instruction counts, cache traffic, registers and occupancy."""
