"""Route files made from the configuration of RabbitMQ and Mosquitto."""
