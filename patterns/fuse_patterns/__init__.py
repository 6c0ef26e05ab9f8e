"""Recognisers: a functional ATen graph goes in, descriptions of sites come out. Nothing here edits a graph."""
