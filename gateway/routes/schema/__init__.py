"""The second stage: every key of the route file, with its type and its description."""
