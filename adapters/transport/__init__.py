"""What all connections share, inbound and outbound: TCP, TLS, WebSockets, buffers and heartbeats."""
