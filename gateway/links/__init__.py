"""Links: the one runner, its local ends, and what the route file makes of them."""
