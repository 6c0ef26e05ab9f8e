"""The custom ops, each declared once with its reference and its launches."""
