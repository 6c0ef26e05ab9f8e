"""The lowering of our ops to Inductor's own allocations and launches."""
