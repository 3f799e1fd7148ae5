"""What a monitor or an admin may see and do: the whole site, or for a limited admin only what its rights reach."""

from collections.abc import Callable

from msgspec import structs

from broker.access.acl import Acl, rights_of
from broker.access.authorizer import Authorizer, UserState
from broker.broker import Broker
from broker.inspect import views
from broker.inspect.views import Totals
from broker.model.errors import Reason, Refused
from broker.model.identity import Identity, Right
from broker.model.message import Message
from broker.model.settings import BUILT_IN_EXCHANGES, Binding, ExchangeSettings, QueueSettings


class OutOfScope(Refused):
    """A limited admin has asked for something beyond its rights."""

    def __init__(self, text: str) -> None:
        super().__init__(Reason.DENIED, text)


class Scope:
    """What one monitor or admin may see and do, for one request. Each `check` raises `OutOfScope`."""

    def __init__(self, broker: Broker, who: Identity) -> None:
        self.who = who
        self._broker = broker
        self._authorizers: dict[str, Authorizer | None] = {}  # None where it has every right
        # Limits that leave nothing out are none. A vhost that has left the route file counts while it holds something.
        self.is_site_wide = who.admin_limits is None or all(map(self._has_every_right, views.vhosts(broker)))

    # Acting

    def check_site(self) -> None:
        if not self.is_site_wide:
            raise OutOfScope(
                f"this concerns the whole site, and the admin {self.who.user!r} is limited to some vhosts or names; "
                "it needs an admin without `vhosts` and grants"
            )

    def check_vhost(self, vhost: str) -> None:
        if not self.has_vhost(vhost):
            raise OutOfScope(f"access to vhost {vhost!r} refused for user {self.who.user!r}")

    def check_all_of(self, vhost: str) -> None:
        self.check_vhost(vhost)
        if not self.has_all_of(vhost):
            raise OutOfScope(f"this needs every right in vhost {vhost!r}, and the admin {self.who.user!r} has fewer")

    def _check(self, vhost: str, ask: Callable[[Authorizer], object]) -> None:
        """`ask` makes the checks that a client's session would. It is not called where the admin has every right."""
        authorizer = self._authorizer(vhost)
        try:
            if authorizer is not None:
                ask(authorizer)
        except Refused as refused:
            raise OutOfScope(refused.text) from None

    def check_queue(self, vhost: str, right: Right | None, name: str) -> None:
        self._check(vhost, lambda authorizer: authorizer.check_queue(right, name))

    def check_exchange(self, vhost: str, right: Right | None, name: str) -> None:
        if right is not None or name not in BUILT_IN_EXCHANGES:
            self._check(vhost, lambda authorizer: authorizer.check_exchange(right, name))

    def check_message(self, vhost: str, message: Message) -> None:
        self._check(vhost, lambda authorizer: authorizer.check_message(message))

    def check_alternate(self, vhost: str, name: str, settings: ExchangeSettings) -> None:
        self._check(vhost, lambda authorizer: authorizer.check_alternate(name, settings))

    def check_dead_letters(self, vhost: str, name: str, settings: QueueSettings) -> None:
        self._check(vhost, lambda authorizer: authorizer.check_dead_letters(name, settings))

    def check_binding(self, vhost: str, binding: Binding) -> None:
        self._check(vhost, lambda authorizer: authorizer.check_destination(binding))
        self._check(vhost, lambda authorizer: authorizer.check_source(binding))

    # Seeing

    def has_vhost(self, vhost: str) -> bool:
        return self.is_site_wide or (vhost in (self.who.vhosts or ()) and self._rights(vhost).has_vhost())

    def has_all_of(self, vhost: str) -> bool:
        """What has no name that a grant could match, such as a link or another's connection, needs this."""
        return self.is_site_wide or self._has_every_right(vhost)

    def has_queue(self, vhost: str, name: str) -> bool:
        """Any right to it will do, as for the next."""
        return self.is_site_wide or _passes(lambda: self.check_queue(vhost, None, name))

    def has_exchange(self, vhost: str, name: str) -> bool:
        return self.is_site_wide or (self.has_vhost(vhost) and _passes(lambda: self.check_exchange(vhost, None, name)))

    def has_binding(self, vhost: str, binding: Binding) -> bool:
        has_destination = self.has_exchange if binding.to_exchange else self.has_queue
        return self.has_exchange(vhost, binding.source) and has_destination(vhost, binding.destination)

    async def totals(self, vhost: str | None = None) -> Totals:
        """Of what it sees in this vhost, or in all."""
        broker = self._broker
        if self.is_site_wide or (vhost is not None and self.has_all_of(vhost)):
            return await views.totals(broker, vhost)
        if vhost is None:
            parts = [structs.astuple(await self.totals(name)) for name in list(broker._vhosts) if self.has_vhost(name)]
            return Totals(*map(sum, zip(*parts, strict=True)))
        return structs.replace(
            await views.totals(broker, vhost, self.has_queue),
            exchanges=sum(self.has_exchange(vhost, name) for name in broker._vhosts[vhost].exchanges),
            connections=sum(view.user == self.who.user for view in views.connections(broker, vhost)),
        )

    def _authorizer(self, vhost: str) -> Authorizer | None:
        if vhost not in self._authorizers:
            self.check_vhost(vhost)
            limited = structs.replace(self.who, grants=self.who.admin_limits)
            is_free = self.has_all_of(vhost)
            self._authorizers[vhost] = (
                None if is_free else Authorizer(self._broker._vhosts[vhost], UserState(), limited, "", False)
            )
        return self._authorizers[vhost]

    def _has_every_right(self, vhost: str) -> bool:
        return vhost in (self.who.vhosts or ()) and self._rights(vhost).is_everything()

    def _rights(self, vhost: str) -> Acl:
        return rights_of(self.who.admin_limits or (), vhost, self.who.user, "")


def _passes(check: Callable[[], None]) -> bool:
    try:
        check()
    except OutOfScope:
        return False
    return True
