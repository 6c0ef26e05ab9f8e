"""The three cheaper ways to compute an attention: a better call of its library, our kernel, or plain products."""
