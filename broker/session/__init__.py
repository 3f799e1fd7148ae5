"""The door into the core: the calls that clients, links and operators make."""
