"""Steps, sketches, bounds and lowering."""
