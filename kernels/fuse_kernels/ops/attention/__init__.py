"""Attention that reads each key head once, and only the blocks of keys that its mask shows."""
