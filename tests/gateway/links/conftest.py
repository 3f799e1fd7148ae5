import pytest

from tests.gateway.links.pairs import make_pair


def _maker(make_site, make_line, pushed):
    def make(source="queue: out", destination="queue: in", settings="", a="", b="", start=True, **timing):
        return make_pair(make_site, make_line, pushed, source, destination, settings, a, b, start, timing)

    return make


@pytest.fixture(params=["push", "pull"])
def linked(request, make_site, make_line):
    """Makes a `Pair`, once with each side dialling."""
    return _maker(make_site, make_line, request.param == "push")


@pytest.fixture
def pushing(make_site, make_line):
    return _maker(make_site, make_line, True)


@pytest.fixture
def pulling(make_site, make_line):
    return _maker(make_site, make_line, False)
