import functools

import pytest

from tests.system.federation.mesh import Mesh


@pytest.fixture
def make_mesh(make_site, make_line):
    return functools.partial(Mesh, make_site, make_line)
