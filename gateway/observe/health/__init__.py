"""The problems of a running site, for `status`, the dashboard and the metrics."""
