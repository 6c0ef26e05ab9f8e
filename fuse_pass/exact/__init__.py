"""Exact mode outside the sites, which gives the rest of a graph eager's bits."""
