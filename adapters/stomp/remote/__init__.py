"""Links to a STOMP broker."""
