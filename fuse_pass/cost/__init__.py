"""The cost model, and what each kind of site saves and costs under it."""
