import pytest

from tests.broker.streams.rig import SMALL_CHUNKS, StreamRig


@pytest.fixture
def rig(tmp_path):
    return StreamRig(tmp_path / "store")


@pytest.fixture
def small_chunks(rig):
    rig.stream_limits = SMALL_CHUNKS
