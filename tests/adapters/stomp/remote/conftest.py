from tests.adapters.http.remote.conftest import make_webhook

__all__ = ["make_webhook"]
