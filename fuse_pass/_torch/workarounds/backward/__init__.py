"""Workarounds for a write to memory that is saved for the backward pass."""
