"""The wire protocols. Each enters the core through `broker.api`."""
