"""The product that operators run: the route file, links, and the command line."""
