from tests.gateway.observe.conftest import _commands_start_afresh, closed_port, crossdock  # noqa: F401
