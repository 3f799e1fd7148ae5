"""Sessions: the calls that clients, links and operators make."""
