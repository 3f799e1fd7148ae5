"""Durations, sizes, choices and text."""

import pytest

from broker.model.settings import Overflow


def queue(folder, settings):
    return folder.load(f"queues: {{q: {{{settings}}}}}").vhosts["/"].queues["q"]


@pytest.mark.parametrize(
    ("text", "milliseconds"),
    [
        ("500ms", 500),
        ("30s", 30_000),
        ("5m", 300_000),
        ("12h", 43_200_000),
        ("7d", 604_800_000),
        ("1h30m", 5_400_000),
        ("1h 30m", 5_400_000),
        ("1.5s", 1500),
        ("0s", 0),
    ],
)
def test_durations(folder, text, milliseconds):
    assert queue(folder, f"ttl: {text}").ttl_ms == milliseconds


@pytest.mark.parametrize(
    ("text", "count"), [("4096", 4096), ("64KiB", 65536), ("10MB", 10**7), ("1.5 GiB", 3 << 29), ("2tb", 2 * 10**12)]
)
def test_sizes(folder, text, count):
    assert queue(folder, f"max_bytes: {text}").max_bytes == count


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("ttl: 30", "`30` has no unit"),
        ("ttl: 5M", "minutes or months"),
        ("ttl: -5s", "not a duration"),
        ("ttl: 30m1h", "not a duration"),
        ("ttl: 1h30", "not a duration"),
        ("ttl: 5min", "not a duration"),
        ("ttl: 0.5ms", "whole number of milliseconds"),
        ("ttl: 99999d", "at most 36500d"),
        ("ack_timeout: 0s", "longer than zero"),
        ("max_bytes: 10M", "not a size"),
        ("max_bytes: 1.000", "not a size"),
        ("max_bytes: 0", "at least 1B"),
        ("max_length: 1e3", "not a whole number"),
        ("max_length: 0", "at least 1"),
        ("max_length: " + "9" * 5000, "not a whole number"),
        ("max_priority: 256", "at most 255"),
        ("overflow: drop_oldest", "did you mean `drop-oldest`?"),
        ("single_consumer: maybe", "not one of `true`"),
        ("ttl: [1s]", "not a list"),
        ("ttl: ''", "the value is empty"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_value_is_refused_with_its_key_and_cause(folder, setting, cause):
    error = folder.error(f"queues:\n  q:\n    {setting}")
    key = setting.partition(":")[0]
    assert error.startswith(f"routes.yaml:3:{len(key) + 7}: `{key}`: ")
    assert cause in error
    assert len(error) < 250


def test_choices_ignore_letter_case(folder):
    settings = queue(folder, "overflow: REJECT, single_consumer: Yes")
    assert (settings.overflow, settings.single_consumer) == (Overflow.REJECT, True)


@pytest.mark.parametrize("text", ["no", "on", "007", "1.10", "12:30", "0x1F", "1e3", "2024-01-02", "Grüße"])
def test_names_keys_and_passwords_stay_as_typed(folder, text):
    routes = folder.load(f"""
        users:
          {text}:
            password: {text}
        queues:
          {text}:
            bind:
              key: {text}
        """)
    assert routes.users[text].password == text
    (binding,) = routes.vhosts["/"].bindings
    assert (binding.destination, binding.key) == (text, text.encode())


def test_null_as_a_password_is_text_and_is_warned_of(folder):
    assert "read as text" in folder.warning("users: {a: {password: null}}")


def test_one_item_stands_for_a_list(folder):
    template = "listen: {amqp: <5672>}\nqueues: {q: {bind: <{key: <a>}>, dedup: {by: <id>}}}"
    bare = folder.load(template.replace("<", "").replace(">", ""))
    assert bare == folder.load(template.replace("<", "[").replace(">", "]"))


def test_a_name_is_measured_in_bytes(folder):
    assert "x" * 255 in folder.load(f"queues: {{{'x' * 255}: }}").vhosts["/"].queues
    assert "is 256 bytes long" in folder.error(f"queues: {{{'é' * 128}: }}")
