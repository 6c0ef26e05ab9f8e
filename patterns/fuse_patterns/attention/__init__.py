"""Attention in a graph: where its operands come from, and what its mask means."""
