"""Tables to feature tensors: pure array code."""
