"""Plain questions about the nodes, views and pointwise arithmetic of a functional ATen graph."""
