"""Bindings for just the granted part of a pattern, where a protocol's users expect that and not a refusal."""

from contextlib import suppress
from typing import Final

from msgspec.structs import replace

from broker.model.errors import Refused
from broker.model.settings import TOPIC_EXCHANGE, Binding
from broker.session.session import Session

# The argument by which a narrowed binding remembers the pattern that was asked for.
_ASKED: Final = "x-narrowed-from"


def bind_granted(session: Session, binding: Binding) -> None:
    for part in _granted_parts(session, binding):
        session.bind(part)


def unbind_granted(session: Session, binding: Binding) -> None:
    for part in _granted_parts(session, binding):
        session.unbind(part)


def regrant(session: Session, queue: str) -> None:
    """Fit what an earlier session bound to the rights of this one, which may be fewer or more."""
    for binding in session.bindings_to(queue):
        if binding.source != TOPIC_EXCHANGE:
            continue
        asked = binding.arguments.get(_ASKED)
        whole = Binding(binding.source, queue, asked) if isinstance(asked, bytes) else binding
        parts: list[Binding] = []
        with suppress(Refused):
            parts = _granted_parts(session, whole)
        if parts != [binding]:
            for part in parts:
                session.bind(part)
            if binding not in parts:
                session.unbind(binding)


def _granted_parts(session: Session, binding: Binding) -> list[Binding]:
    parts = session.login.authorizer.readable(binding.source, binding.key, True)
    if parts == [binding.key]:
        return [binding]
    return [replace(binding, key=part, arguments={_ASKED: binding.key}) for part in parts]
