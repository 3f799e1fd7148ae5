"""Waiting for an event, but not for ever, and for clients to be served."""

import asyncio
from contextlib import suppress
from typing import Final

_TURNS_OF_AN_ANSWER: Final = 4


async def is_set_within(event: asyncio.Event, seconds: float | None) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()


async def serve_clients() -> None:
    """Between two long steps. A client's answer takes a few turns, so after just one it would wait for both steps."""
    for _ in range(_TURNS_OF_AN_ANSWER):
        await asyncio.sleep(0)
