"""The private torch APIs that the ops need without the backend. Inductor is imported only while it compiles."""
