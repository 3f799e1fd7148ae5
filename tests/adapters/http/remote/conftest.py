import contextlib

import pytest

from tests.adapters.http.remote.webhook import Webhook


@pytest.fixture
def make_webhook():
    """`make_webhook(answer, tls=)`, started."""
    with contextlib.ExitStack() as cleanup:
        yield lambda *args, **options: cleanup.enter_context(contextlib.closing(Webhook(*args, **options))).start()
