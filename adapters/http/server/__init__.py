"""The HTTP server, with its limits, logins and allowed origins."""
