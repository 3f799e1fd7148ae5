"""Brings live sessions in line with a change of users or vhosts."""

from broker.model.errors import Refused
from broker.session.session import Session
from gateway.auth.errors import Rejected
from gateway.auth.identity import Admitted
from gateway.auth.users import Users


def enforce(roster: Users, session: Session) -> None:
    before, tenure = session.identity, session.tenure
    if session.is_closed or not isinstance(before, Admitted):  # the site's own sessions have no login
        return
    if session.vhost_name not in roster.vhosts:
        tenure.dismiss(f"the vhost {session.vhost_name!r} has been removed")
        return
    try:
        who = roster.judge(before)
    except Rejected as rejection:
        tenure.dismiss(rejection.cause, is_revoked=True)
        return
    if who == before:
        return
    if tenure.guard.is_link and (who.grants, who.sites, who.publish_rate) != (
        before.grants,
        before.sites,
        before.publish_rate,
    ):
        # What a link may carry is agreed when it attaches. It dials again, and loses nothing.
        tenure.dismiss("the user's rights have changed")
        return
    publishing, delivery = tenure.publishing, tenure.delivery
    try:
        session.renew(who)
        if tenure.on_new_rights is not None:
            tenure.on_new_rights()
    except Refused as refusal:
        tenure.dismiss(f"the user's rights have changed: {refusal.text}", is_revoked=True)
        return
    if delivery is not None and delivery is not tenure.delivery:
        delivery.wake_early()
    if publishing is not None and publishing is not tenure.publishing and tenure.on_excess is not None:
        tenure.on_excess(0)  # ends a wait under the old rate
