"""A link's steps: what it does to its messages at the source's site, before they leave.

A step sees what the source delivers, in that order, with the changes of the steps before it. Dedup and parking go by
the message as it came, so a replay passes the steps again.
"""

from collections.abc import Sequence
from enum import Enum
from typing import Protocol

from msgspec import Struct

from adapters.link.contract import Delivery


class StopAction(Enum):
    PARK = "park"
    DROP = "drop"


class Stop(Struct, frozen=True):
    """Why a message goes no further. It is parked or dropped, counted, and settled at its source."""

    action: StopAction
    reason: str  # for a drop, the cause under which it is counted
    is_routine: bool = False  # a drop that is meant, and so is not reported as a loss


class Step(Protocol):
    def apply(self, batch: list[Delivery]) -> Sequence[Delivery | Stop]:
        """For each delivery, in order: itself, a changed copy with the same serial, or a `Stop`.

        It does not wait, raise, or alter what it is given. A message that is not settled can come again with the same
        serial, after an outage or a restart, and must then get the same outcome.
        """


def run_steps(steps: Sequence[Step], batch: list[Delivery]) -> dict[int, Delivery | Stop]:
    """What the steps make of each delivery, by serial and in order. It is empty if there are no steps."""
    outcomes: dict[int, Delivery | Stop] = {}
    for step in steps:
        if outcomes:
            batch = [outcome for outcome in outcomes.values() if isinstance(outcome, Delivery)]
        outcomes.update(zip([delivery.serial for delivery in batch], step.apply(batch), strict=True))
    return outcomes
