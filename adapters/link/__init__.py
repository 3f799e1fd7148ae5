"""The two ends of a link: what every kind must do, and what the remote kinds share."""
