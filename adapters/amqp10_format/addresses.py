"""RabbitMQ's addresses: `/queues/NAME` and `/exchanges/NAME/KEY`, with percent-encoded parts."""

from urllib.parse import quote, unquote, unquote_to_bytes


def parse_address(address: str) -> tuple[str, bytes] | None:
    """The exchange and the key. A queue is a key on the exchange "", and may be given by its bare name."""
    if not address.startswith("/"):
        return ("", address.encode()) if address else None
    parts = address.split("/", 4)[1:]
    if len(parts) == 2 and parts[0] == "queues" and parts[1]:
        return "", unquote(parts[1]).encode()
    if len(parts) in (2, 3) and parts[0] == "exchanges" and parts[1]:
        return unquote(parts[1]), unquote_to_bytes(parts[2]) if len(parts) == 3 else b""
    return None


def queue_address(name: str) -> str:
    return "/queues/" + quote(name, safe="", errors="replace")


def exchange_address(name: str, key: bytes) -> str:
    return f"/exchanges/{quote(name, safe='')}/{quote(key, safe='')}"
