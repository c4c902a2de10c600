"""Kernels as bands of loops with their accesses, read from graphs, isl trees and TOML."""
