"""What CONNECT settles: the version, the heartbeats, the user and the vhost."""

from typing import Final

from adapters.stomp.codec import V1_0, VERSIONS, StompError, is_number, shown
from adapters.transport.connection import Connection
from broker.api import Broker, Session
from broker.model.errors import Reason, Refused
from broker.model.identity import Credentials

_FASTEST_BEAT_MS: Final = 1000


def agree_on_version(headers: dict[str, str]) -> str:
    offered = headers.get("accept-version", V1_0)
    common = [version for version in VERSIONS if version in offered.replace(" ", "").split(",")]
    if not common:
        raise StompError(f"none of the versions {shown(offered)} is supported; use one of {', '.join(VERSIONS)}")
    return common[-1]


def agree_on_heartbeats(headers: dict[str, str]) -> tuple[int, int]:
    """The milliseconds between our beats, and between the client's. 0 is never."""
    text = headers.get("heart-beat", "0,0")
    sends, _, wants = text.replace(" ", "").partition(",")
    if not is_number(sends) or not is_number(wants):
        raise StompError(f"the header 'heart-beat' must be two numbers, such as 10000,10000, not {shown(text)}")
    return int(wants) and max(int(wants), _FASTEST_BEAT_MS), int(sends) and max(int(sends), _FASTEST_BEAT_MS)


async def log_in(broker: Broker, headers: dict[str, str], connection: Connection, default_vhost: str) -> Session:
    login = Credentials(
        headers.get("login"), headers.get("passcode", "").encode(), connection.address, connection.certificate
    )
    host = headers.get("host", "")
    try:
        return await broker.log_in(login, host or default_vhost)
    except Refused as refusal:
        # Many clients send the name that they dialled. Any other unknown name is more likely a mistyped vhost.
        is_dialled_name = host in ("localhost", broker.site) or "." in host or ":" in host
        if refusal.reason is not Reason.NO_VHOST or not is_dialled_name:
            raise
    return await broker.log_in(login, default_vhost)
