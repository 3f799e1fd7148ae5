"""What a node that was deposed lets go of."""

import gc
import weakref
from typing import Annotated

from fastapi import Depends, FastAPI

from gateway.node.open_store import forget_earlier_routes


def test_no_library_cache_keeps_what_earlier_routes_held():
    """It fails when FastAPI or `typing` gains a cache that is not cleared."""

    class Gate:
        def admin(self) -> str:
            return "ann"

    def serve(gate):
        @FastAPI().get("/")
        async def handler(who: Annotated[str, Depends(gate.admin)]) -> str:
            return gate.admin()

        return weakref.ref(gate)

    held = serve(Gate())
    gc.collect()
    assert held() is not None
    forget_earlier_routes()
    gc.collect()
    assert held() is None
