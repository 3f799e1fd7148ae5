"""`python -m gateway` is the `crossdock` command."""

from gateway.cli.main import main

main()
