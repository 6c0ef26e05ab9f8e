"""The report of what was fused and why not, and how it is collected and printed."""
