"""Site to site: one WebSocket, dialled by one side, that carries the ends of any number of links."""
