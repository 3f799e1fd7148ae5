"""Encryption at rest, around any kind of store."""
