"""The route file. `model` is what it resolves to, and `loader.load` reads it."""
