"""What all protocol servers share: buffered connections, listeners and timeouts."""
