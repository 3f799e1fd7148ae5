"""HTTP for clients: publishing, Server-Sent Events and pulling."""
