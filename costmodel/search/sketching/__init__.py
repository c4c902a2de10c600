"""The rules that make a graph's sketches, and samplers over them."""
