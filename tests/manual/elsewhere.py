"""What the manual shows and this folder does not run: by page and first words, the test that does, or why none can."""

RUN_BY = {
    ("README.md", "pip install ."): "gateway/cli/test_demo.py::test_the_demo_runs_from_a_wheel",
    ("README.md", "crossdock demo"): "gateway/cli/test_demo.py::test_the_demo_runs_from_a_wheel",
    ("README.md", "crossdock run"): "gateway/cli/test_run.py::test_the_shipped_route_file_does_what_its_comments_say",
    ("amqp.md", "python examples/orders.py"): "adapters/amqp/server/test_examples.py::test_orders",
    ("amqp.md", "python examples/workers.py"): "adapters/amqp/server/test_examples.py::test_workers",
    ("amqp.md", "python examples/rpc_"): "adapters/amqp/server/test_examples.py::test_rpc",
    ("recipes/jetstream.md", "site: plant-1"): "adapters/nats/remote/test_recipe.py::test_the_recipe",
    (
        "recipes/mosquitto.md",
        "site: plant-1\nremotes:\n  hq",
    ): "adapters/mqtt/remote/test_links.py::test_the_recipe_replaces",
    (
        "recipes/mosquitto.md",
        "site: plant-1\nremotes:\n  plant",
    ): "adapters/mqtt/remote/test_links.py::test_the_recipe_joins",
    ("recipes/rabbitmq.md", "site: shop"): "adapters/amqp/remote/test_recipe.py::test_moving_off_rabbitmq",
    # With the same parameter, through RabbitMQ's API.
    (
        "recipes/rabbitmq.md",
        "rabbitmqctl set_parameter",
    ): "adapters/amqp/remote/test_recipe.py::test_rabbitmqs_shovel_moves",
    ("recipes/webhook.md", "listen:"): "adapters/http/remote/test_recipe.py::test_the_recipe",
    ("recipes/webhook.md", "curl -s localhost"): "adapters/http/remote/test_recipe.py::test_the_recipe",
    ("stomp.md", "npm ci --prefix examples/browser"): "examples/test_browser.py::test_the_page_shows_readings",
    ("stomp.md", "python3 -m http.server"): "examples/test_browser.py::test_the_page_shows_readings",
}

_CHANGES_THE_MACHINE = "needs root and systemd; tests/compose has systemd-analyze verify the unit"
_RABBITMQS_OWN = "RabbitMQ's own command; the test puts a file of that form in its place"

NOT_RUN = {
    ("README.md", "make run"): "installs from the network and takes the usual ports; its route file is run here",
    ("README.md", "make test"): "runs these tests",
    ("README.md", "make peers"): "runs the tests of links twice, which takes ten minutes",
    ("amqp.md", "pip install aio-pika"): "installs what the tests already have",
    ("deploying.md", "docker "): "needs a container engine; tests/compose runs the image's route files as processes",
    ("deploying.md", "helm install"): "needs a cluster; tests/compose renders the chart and runs its pod's command",
    ("deploying.md", "python3 -m venv /opt"): _CHANGES_THE_MACHINE,
    ("deploying.md", "useradd"): _CHANGES_THE_MACHINE,
    ("deploying.md", "install "): _CHANGES_THE_MACHINE,
    ("deploying.md", "systemctl"): _CHANGES_THE_MACHINE,
    ("import.md", "rabbitmqctl export_definitions"): _RABBITMQS_OWN,
    ("management-api.md", "rabbitmqctl export_definitions"): _RABBITMQS_OWN,
}


def is_listed(page, text):
    return any(page == listed and text.startswith(start) for listed, start in RUN_BY | NOT_RUN)
