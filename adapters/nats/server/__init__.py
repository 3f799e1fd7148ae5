"""Serving core NATS clients."""
