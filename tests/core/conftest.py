import pytest

from tests.core.rig import Rig


@pytest.fixture(params=["memory", "sqlite"])
def rig(request, tmp_path):
    """`async with rig:` runs a broker on each kind of store."""
    return Rig(tmp_path / "store" if request.param == "sqlite" else None)
