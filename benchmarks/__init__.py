"""Workloads, their measurement and the targets. Run the modules from the root of the checkout."""
