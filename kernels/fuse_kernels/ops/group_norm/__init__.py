"""GroupNorm is a template: a hand-written core between a generated prologue and epilogue."""
