"""What operators ask a running site."""
