"""RabbitMQ's management API, under /api."""
