import pytest

from tests.broker.rig import Rig


@pytest.fixture
def rig(tmp_path):
    """`async with rig:` runs a broker. The tests of commits, damage and the model try the other kinds of store."""
    return Rig(tmp_path / "store")


@pytest.fixture(autouse=True)
def _quick_keys(request, monkeypatch):
    """These tests open encrypted stores by the hundred. Those with `true_keys`, and real sites, pay the full price."""
    if "true_keys" not in request.fixturenames:
        monkeypatch.setattr("broker.store.encryption.cipher._SCRYPT_COST", 16)


@pytest.fixture
def true_keys():
    """Keys are derived as in a real site."""
