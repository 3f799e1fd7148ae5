"""Federated exchanges: who wants what, and each message once."""
