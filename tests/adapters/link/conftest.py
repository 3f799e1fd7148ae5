from tests.adapters.mqtt.remote.conftest import broker

__all__ = ["broker"]
