"""`crossdock schema`."""

import json

from gateway.cli.errors import plain_errors


def schema() -> None:
    """Print the JSON Schema of the route file, for editors.

    \b
    crossdock schema > routes.schema.json
    Then start the route file with: # yaml-language-server: $schema=routes.schema.json
    """
    from gateway.routes.schema.json_schema import route_file_schema

    with plain_errors():
        print(json.dumps(route_file_schema(), indent=2), flush=True)
