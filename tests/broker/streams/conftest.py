import pytest

from tests.broker.streams.rig import StreamRig


@pytest.fixture
def rig(tmp_path):
    return StreamRig(tmp_path / "store")


@pytest.fixture
def small_chunks(monkeypatch):
    """Ten messages fill a chunk, so that a few hundred cross many edges. None stays in memory once it is full."""
    monkeypatch.setattr("broker.streams.log._MAX_SPAN", 10)
    monkeypatch.setattr("broker.store.stream_chunks._CACHE_BYTES", 0)
