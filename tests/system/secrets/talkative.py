"""Runs a site that logs every refusal, since the one line that it would leave out might be the one with a secret."""

from adapters.transport.log_limit import LimitedLog
from gateway.cli import main

if __name__ == "__main__":
    LimitedLog.warn = lambda self, _, text: self._log.warning("%s", text)
    main.main()
