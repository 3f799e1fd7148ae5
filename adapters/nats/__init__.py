"""The core NATS protocol."""
