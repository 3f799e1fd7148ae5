"""What a user may do, and how fast."""
