"""The HTTP server, with its limits, logins and errors."""
