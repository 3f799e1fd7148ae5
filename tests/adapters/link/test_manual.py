"""docs/other-brokers.md."""

import re

from gateway.routes import loader
from tests.support.build import PROJECT

PAGE = PROJECT / "docs/other-brokers.md"


def test_its_route_file_loads_without_a_warning(tmp_path):
    [example] = re.findall(r"(?ms)^```yaml\n(.*?)^```", PAGE.read_text())
    (tmp_path / "routes.yaml").write_text(example)
    routes = loader.load(tmp_path / "routes.yaml", dict.fromkeys(re.findall(r"\$\{(\w+)\}", example), "secret"))
    assert (list(routes.shovels), routes.warnings) == (["orders"], ())
