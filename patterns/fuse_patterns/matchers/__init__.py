"""The cores that fusions look for: norms, rotations, gates and SiLU, in any spelling."""
