"""Ways to log in. Each returns an identity, which the core checks."""
