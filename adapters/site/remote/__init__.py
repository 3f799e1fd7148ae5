"""Links to another crossdock site: the side that dials."""
