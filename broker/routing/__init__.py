"""A vhost's exchanges and bindings, and the way of a published or dead message into queues."""
