"""Links to a webhook."""
