"""Links to a NATS server, with or without JetStream."""
