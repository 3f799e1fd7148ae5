import os

import pytest

from tests.support.install import UnavailableError


def installed(install):
    try:
        return install()
    except UnavailableError as error:
        (pytest.fail if os.environ.get("CI", "").lower() in ("true", "1") else pytest.skip)(str(error))
