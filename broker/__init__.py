"""The core: routing, queues and the store. It knows no protocol and no socket."""
