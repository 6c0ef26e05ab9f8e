"""The graph builder, and the code that puts each of our ops into a graph."""
