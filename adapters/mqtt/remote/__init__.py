"""Links to another MQTT broker."""
