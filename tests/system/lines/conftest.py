import functools

import pytest

from tests.system.lines.sites import Sites


@pytest.fixture(params=["push", "pull"])
def joined(request, make_site, make_line):
    """Makes `Sites`, once with each side dialling."""
    return functools.partial(Sites, make_site, make_line, request.param == "push")
