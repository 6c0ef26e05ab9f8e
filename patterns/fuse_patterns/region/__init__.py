"""A region of the graph is grown around a core, and then translated to a row program."""
