"""From Mosquitto's configuration to a route file."""
