"""The routes by which HTTP clients publish, pull and subscribe."""
