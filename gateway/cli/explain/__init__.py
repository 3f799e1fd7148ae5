"""Where a message would go, found by giving it to the real core of each site, in memory and without a socket."""
