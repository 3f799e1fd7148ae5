"""An identity that remembers how it logged in, so that it can be judged again when the users change."""

from enum import Enum

from msgspec import Struct, structs

from broker.model.identity import Identity


class Way(Enum):
    OPEN = "open"
    ANONYMOUS = "anonymous"
    PASSWORD = "password"
    CERTIFICATE = "certificate"
    DIRECTORY = "directory"
    TOKEN = "token"


class Basis(Struct, frozen=True):
    way: Way
    # What the login rests on: the password's hash, the directory's groups, the token's issuer and audience, or
    # for a certificate whether its name was a user's.
    proof: object = None

    def __repr__(self) -> str:
        return f"Basis({self.way.value})"


class Admitted(Identity, frozen=True):
    basis: Basis = Basis(Way.OPEN)


def admitted(who: Identity, basis: Basis) -> Admitted:
    return Admitted(**{**structs.asdict(who), "basis": basis})


def unjudged(name: str, way: Way, proof: object = None) -> Admitted:
    """It has no rights until `Roster.judge` gives it its own."""
    return Admitted(name, vhosts=(), sites=(), may_monitor=False, grants=(), basis=Basis(way, proof))
