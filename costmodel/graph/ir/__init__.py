"""Typed scalar expressions, and what can be proved about them."""

from costmodel.graph.ir import arithmetic as arithmetic  # which gives expressions their operators
