"""Route files written to a temporary folder and loaded in this process."""

import textwrap

import pytest

from gateway.routes import loader


class Folder:
    def __init__(self, path):
        self.path = path

    def write(self, text, name="routes.yaml"):
        file = self.path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).lstrip("\n").encode())
        return file

    def check(self, text, needs_secrets=True, **environment):
        return loader.check(self.write(text), environment, needs_secrets=needs_secrets)

    def load(self, text, **environment):
        """The routes of a file that has no error and no warning."""
        routes = loader.load(self.write(text), environment)
        assert routes.warnings == ()
        return routes

    def errors(self, text, **environment):
        report = self.check(text, **environment)
        assert report.routes is None
        return [self._line(error) for error in report.errors]

    def error(self, text, **environment):
        """The only error: one mistake must not bring others after it."""
        errors = self.errors(text, **environment)
        assert len(errors) == 1, errors
        return errors[0]

    def warning(self, text, **environment):
        warnings = loader.load(self.write(text), environment).warnings
        assert len(warnings) == 1, warnings
        return self._line(warnings[0])

    def _line(self, problem):
        return str(problem).replace(f"{self.path}/", "")


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path)
