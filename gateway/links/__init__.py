"""Links: the one runner, what it stores, and what the route file makes of them."""
