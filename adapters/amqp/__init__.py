"""AMQP 0-9-1, with the extensions and the behaviour of RabbitMQ."""
