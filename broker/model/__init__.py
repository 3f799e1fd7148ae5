"""Messages, settings, identities and the pure functions on them. Every layer may import these."""
