"""The route file. `model` is what it resolves to, and `loader` reads it."""
