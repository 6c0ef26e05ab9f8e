"""The language of row programs: its nodes, its primitives, its text and its reference."""
