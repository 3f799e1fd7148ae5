"""Links to another AMQP 0-9-1 broker."""
