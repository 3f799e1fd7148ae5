"""Serving STOMP clients."""
