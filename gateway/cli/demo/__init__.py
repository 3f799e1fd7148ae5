"""`crossdock demo`: two real sites, real clients, and a count of what got through."""
