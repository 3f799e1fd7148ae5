"""How a command finds a running site, and talks to it."""
