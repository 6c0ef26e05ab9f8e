"""The generator that turns a row program into Triton source."""
