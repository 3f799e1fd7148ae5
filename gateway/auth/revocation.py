"""Brings live sessions in line with a change of users or vhosts."""

from broker.api import Session
from broker.model.errors import Refused
from gateway.auth.errors import Rejected
from gateway.auth.identity import Admitted
from gateway.auth.users import Users


def enforce(roster: Users, session: Session) -> None:
    before, login = session.identity, session.login
    if session.is_closed or not isinstance(before, Admitted):  # the site's own sessions have no login
        return
    if session.vhost_name not in roster.vhosts:
        login.dismiss(f"the vhost {session.vhost_name!r} has been removed")
        return
    try:
        who = roster.judge(before)
    except Rejected as rejection:
        login.dismiss(rejection.cause, is_revoked=True)
        return
    if who == before:
        return
    if login.authorizer.is_link and (who.grants, who.sites, who.publish_rate) != (
        before.grants,
        before.sites,
        before.publish_rate,
    ):
        # What a link may carry is agreed when it attaches. It dials again, and loses nothing.
        login.dismiss("the user's rights have changed")
        return
    publishing, delivery = login.publishing, login.delivery
    try:
        session.renew(who)
        if login.on_new_rights is not None:
            login.on_new_rights()
    except Refused as refusal:
        login.dismiss(f"the user's rights have changed: {refusal.text}", is_revoked=True)
        return
    if delivery is not None and delivery is not login.delivery:
        delivery.wake_early()
    if publishing is not None and publishing is not login.publishing and login.on_excess is not None:
        login.on_excess(0)  # ends a wait under the old rate
