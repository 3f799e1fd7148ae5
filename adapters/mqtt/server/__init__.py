"""Serving MQTT clients."""
