"""The ports that a site listens on, and what each serves."""
