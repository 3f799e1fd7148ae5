"""Serving AMQP 1.0 clients. Its types and message format are in `amqp10_format`."""
