"""Federated exchanges: which site wants what, and each message once."""
