"""What a connection's open transactions hold back, within a bound for each connection and one for the site."""

from typing import Final

from adapters.stomp.codec import StompError, shown
from adapters.stomp.server.subscriptions import Ack
from broker.model.memory_cost import memory_cost
from broker.model.message import Message
from broker.model.settings import Limits

_STEP_COST: Final = 300


class TransactionBudget:
    """The memory that all open transactions share."""

    def __init__(self, limits: Limits) -> None:
        self.each = self.left = 0
        self.fit(limits)

    def fit(self, limits: Limits) -> None:
        each = max(limits.memory // 16, limits.message_size + (1 << 20))
        self.left += 2 * (each - self.each)
        self.each = each


class Transaction:
    """What one open transaction holds back until its COMMIT."""

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self.acks: list[Ack] = []
        self.receipts: list[str] = []  # of its SENDs
        self.cost = 0


class Transactions:
    """A connection's open transactions, by name."""

    def __init__(self, budget: TransactionBudget) -> None:
        self._budget = budget
        self._open: dict[str, Transaction] = {}
        self._cost = 0

    def begin(self, name: str) -> None:
        if name in self._open:
            raise StompError(f"the transaction {shown(name)} has already begun")
        self._open[name] = Transaction()
        self._grow(name, 2 * _STEP_COST + len(name))

    def add_message(self, name: str, message: Message, receipt: str | None) -> None:
        transaction = self._grow(name, memory_cost(message) + len(receipt or ""))
        transaction.messages.append(message)
        if receipt is not None:
            transaction.receipts.append(receipt)

    def add_ack(self, name: str, ack: Ack) -> None:
        self._grow(name, _STEP_COST + len(ack.tag)).acks.append(ack)

    def end(self, name: str) -> Transaction:
        transaction = self._find(name)
        del self._open[name]
        self._cost -= transaction.cost
        self._budget.left += transaction.cost
        return transaction

    def abort_all(self) -> None:
        for name in list(self._open):
            self.end(name)

    def _find(self, name: str) -> Transaction:
        transaction = self._open.get(name)
        if transaction is None:
            raise StompError(f"there is no transaction {shown(name)}")
        return transaction

    def _grow(self, name: str, cost: int) -> Transaction:
        transaction, budget = self._find(name), self._budget
        if self._cost + cost > budget.each:
            raise StompError(f"this connection's open transactions are larger than the limit of {budget.each} bytes")
        if cost > budget.left:
            raise StompError("the site has no room for more open transactions; try again later")
        transaction.cost += cost
        self._cost += cost
        budget.left -= cost
        return transaction
