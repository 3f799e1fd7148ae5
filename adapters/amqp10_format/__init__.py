"""AMQP 1.0's types and message sections, for the protocols that carry them."""
