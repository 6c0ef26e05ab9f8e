"""The stages that every graph goes through: the driver of the fusions, and the passes before and behind it."""
