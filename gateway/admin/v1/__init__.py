"""The site's own API for operators, under /v1, with /metrics."""
