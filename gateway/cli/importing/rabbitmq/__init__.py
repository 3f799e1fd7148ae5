"""From RabbitMQ's definitions to a route file."""
