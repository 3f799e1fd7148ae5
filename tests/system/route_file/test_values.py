"""Each way to write a value in the route file, by what a running site does with it."""

import time

import pytest
from pika.exceptions import ChannelClosedByBroker

from tests.adapters.http.api.clients import bodies, drain, publish
from tests.gateway.links.pairs import link_of
from tests.support import amqp

DURATIONS = {"500ms": 500, "30s": 30_000, "5m": 300_000, "12h": 43_200_000, "7d": 604_800_000, "1h30m": 5_400_000}
SIZES = {"4096": 4096, "64KiB": 65_536, "1MB": 1_000_000}
AS_TYPED = ["no", "007", "1.10", "12:30"]
ODD_PASSWORD = "p@ss/w:rd#%41"
ROUTES = """
version: 1
site: hub-1_a
users:
  admin: {password: admin, role: ADMIN}
  default: {password: "${CONTRACT_UNSET:-fallback}"}
  given: {password: "${GIVEN:-fallback}"}
  within: {password: "a-${GIVEN}-${file:secrets/word}-z"}
  literal: {password: "$${GIVEN}"}
  syntax: {password: "${LIKE_YAML}"}
  "no": {password: no}
  "007": {password: 007}
  "1.10": {password: 1.10}
  clock: {password: 12:30}
  edge: {password: "${ODD}"}
  paced: {password: paced, rate: 1KiB/s}
exchanges: {loud: FanOut}
queues:
  loud: {bind: {exchange: loud}, max_length: 1, overflow: REJECT}
  anchored: &short {max_length: 1}
  aliased: *short
  merged: {<<: *short, overflow: reject}
"""
ROUTES += "".join(f"  ttl-{text}: {{ttl: {text}}}\n" for text in DURATIONS)
ROUTES += "".join(f"  size-{text}: {{max_bytes: {text}, overflow: reject}}\n" for text in SIZES)
ROUTES += "".join(f"  {text}:\n    bind:\n      exchange: amq.direct\n      key: {text}\n" for text in AS_TYPED)


@pytest.fixture(scope="module")
def site(make_module_site):
    env = {"GIVEN": "set", "LIKE_YAML": "*a, b: {c} # d", "ODD": ODD_PASSWORD}
    site = make_module_site(ROUTES, env=env, auth=("admin", "admin"), start=False)
    (site.folder / "secrets").mkdir()
    (site.folder / "secrets/word").write_text("filed\n")
    return site.start()


def is_taken(site, path, body=b"x"):
    answer = site.http("POST", path, body)
    assert answer.status == 202 or "full" in answer.json()["error"], answer.body
    return answer.status == 202


@pytest.mark.parametrize(
    "login",
    [
        ("default", "fallback"),
        ("given", "set"),
        ("within", "a-set-filed-z"),
        ("literal", "${GIVEN}"),
        ("syntax", "*a, b: {c} # d"),
        ("no", "no"),
        ("007", "007"),
        ("1.10", "1.10"),
        ("clock", "12:30"),
    ],
    ids=lambda login: login[0],
)
def test_a_password_is_what_its_form_says(site, login):
    assert site.http("POST", "/v1/topics/a", b"x", auth=login).status == 202


def test_a_variable_in_a_urls_password_is_taken_literally(site, make_site):
    routes = f"""
        site: edge
        remotes: {{hub: "crossdock://edge:${{ODD}}@127.0.0.1:{site.port("http")}"}}
        shovels: {{move: {{from: {{queue: out}}, to: {{remote: hub, queue: from-edge}}}}}}
    """
    edge = make_site(routes, env={"ODD": ODD_PASSWORD})
    publish(edge, "/v1/queues/out", b"x")
    link_of(edge, moved=1)
    assert bodies(drain(site, "from-edge")) == ["x"]


@pytest.mark.parametrize("text", AS_TYPED)
def test_names_and_keys_stay_text(site, text):
    publish(site, f"/v1/exchanges/amq.direct?key={text}", text)
    assert bodies(drain(site, text)) == [text]


@pytest.mark.parametrize(("text", "milliseconds"), DURATIONS.items())
def test_a_duration_is_that_many_milliseconds_to_a_client(site, text, milliseconds):
    with amqp.channel(site) as channel:
        channel.queue_declare(f"ttl-{text}", durable=True, arguments={"x-message-ttl": milliseconds})
        with pytest.raises(ChannelClosedByBroker, match="inequivalent arg 'x-message-ttl'"):
            channel.queue_declare(f"ttl-{text}", durable=True, arguments={"x-message-ttl": milliseconds + 1})


@pytest.mark.parametrize(("text", "size"), SIZES.items())
def test_a_size_holds_to_the_byte(site, text, size):
    sent = [bytes(size - 1), b"1", b"2"]
    assert [is_taken(site, f"/v1/queues/size-{text}", body) for body in sent] == [True, True, False]


def test_a_users_rate_may_be_one_value(site):
    began = time.monotonic()
    for size in (1400, 1):  # a second's worth passes at once, and the rest is owed
        publish(site, "/v1/topics/a", bytes(size), auth=("paced", "paced"))
    assert time.monotonic() - began > 0.3  # a busy machine only adds to it


def test_enumerated_values_ignore_case(site):
    assert [is_taken(site, f"/v1/exchanges/loud?key={key}") for key in "ab"] == [True, False]
    assert site.http("POST", "/v1/reload").status == 200


def test_anchors_and_merges_carry_settings(site):
    for queue, kept in {"anchored": "2", "aliased": "2", "merged": "1"}.items():
        assert [is_taken(site, f"/v1/queues/{queue}", body) for body in "12"] == [True, kept == "2"]
        assert bodies(drain(site, queue)) == [kept]


def test_the_store_is_in_a_folder_named_for_the_site(site):
    assert [folder.name for folder in (site.folder / "data").iterdir()] == ["hub-1_a"]


def test_paths_start_at_the_files_folder_and_not_where_the_site_runs(make_site):
    site = make_site("store: kept\ninclude: more/*.yaml\nusers: {ann: {password: '${file:word}'}}", start=False)
    home = site.folder / "elsewhere"
    (home / "more").mkdir(parents=True)
    (home / "more/queues.yaml").write_text("queues: {included: }")
    (home / "word").write_text("filed")
    site.file = site.file.rename(home / "routes.yaml")
    assert publish(site.start(), "/v1/queues/included", auth=("ann", "filed"))["routed"]
    assert any((home / "kept").iterdir()) and not (site.folder / "kept").exists()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        ("version: 2", "`version: 2` needs a newer"),
        ("queues: {q: {ttl: 30}}", "unit"),
        ("users: {ann: {password: '${CONTRACT_UNSET}'}}", "CONTRACT_UNSET"),
        ("queues: {q: {bind: {topic: sensors.*}}}", "sensors/+"),
        ("queues: {q: {bind: {key: sensors/#}}}", "sensors.#"),
        ("queues: {q: {bind: {exchange: nowhere}}}", "nowhere"),
        ("queues: {q: {max_lenght: 1}}", "did you mean `max_length`"),
        ("queues: {q: {bind: {key: *.a}}}", "in quotes"),
    ],
)
def test_a_running_site_refuses_what_the_rules_forbid(site, text, cause):
    running = site.file.read_text()
    site.file.write_text(text and text + running[running.index("\nlisten:") :])
    try:
        answer = site.http("POST", "/v1/reload")
    finally:
        site.file.write_text(running)
    assert answer.status == 422 and cause in "\n".join(answer.json()["errors"]), answer.body
