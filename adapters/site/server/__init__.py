"""The side of the site protocol that is dialled."""
