"""What Prometheus is told. It is all gathered at the scrape, so no message pays for it."""
