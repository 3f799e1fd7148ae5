"""The one kind of queue, which serves clients, MQTT sessions and links' buffers alike."""
