"""How a running site is doing: its health, its metrics and its recent past."""
