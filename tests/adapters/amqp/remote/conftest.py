import pytest

from tests.adapters.amqp.remote.kit import Rabbit
from tests.adapters.http.remote.conftest import make_webhook

__all__ = ["make_webhook"]


@pytest.fixture
def kit(rabbitmq, make_kit):
    return make_kit(Rabbit)


@pytest.fixture
def line(rabbitmq, make_line):
    return make_line(rabbitmq.port())
