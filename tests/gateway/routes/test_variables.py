"""Variables and secret files, and that no secret shows."""

import pytest


def password(folder, text, **environment):
    return folder.load(f"users:\n  u:\n    password: {text}", **environment).users["u"].password


def url(folder, text, **environment):
    return folder.load(f"site: a\nremotes:\n  r: {text}", **environment).remotes["r"].urls[0]


@pytest.mark.parametrize(
    ("text", "filled"),
    [
        ("${A}", "one"),
        ("x${A}-${A}y", "xone-oney"),
        ("${A:-other}", "one"),
        ("${UNSET:-other}", "other"),
        ("${EMPTY:-other}", "other"),
        ("x${EMPTY}${UNSET:-}", "x"),
        ("$${A}", "${A}"),
        ("$A$$", "$A$$"),
        ("${TRICKY}", "${A}: [#\n"),
    ],
)
def test_variables(folder, text, filled):
    assert password(folder, text, A="one", EMPTY="", TRICKY="${A}: [#\n") == filled


def test_a_variable_may_stand_in_any_kind_of_value(folder):
    routes = folder.load("listen: {amqp: '${PORT}'}\nqueues: {q: {ttl: '${N}s', dedup: '${D:-off}'}}", PORT="7", N="3")
    queue = routes.vhosts["/"].queues["q"]
    assert (routes.listeners[0].port, queue.ttl_ms, queue.dedup) == (7, 3000, None)


@pytest.mark.parametrize(("content", "value"), [(b"a", "a"), (b"a\n", "a"), (b"a\r\n", "a"), (b" a \n\n", " a \n")])
def test_a_secret_file_loses_one_final_newline(folder, content, value):
    folder.write(content, "secrets/u")
    assert password(folder, "${file:secrets/u}") == value


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("${UNSET}", "the variable `UNSET` is not set"),
        ("${EMPTY}", "empty once `${EMPTY}` is filled in"),
        ("${A", "never closed"),
        ("${A:-${B}}", "cannot hold another"),
        ("${A-b}", "expected `${NAME}`"),
        ("${file:absent}", "`absent` does not exist"),
        ("${file:large}", "larger than the limit of 64KiB"),
        ("${BYTES}", "not valid UTF-8"),
    ],
)
def test_a_value_that_cannot_be_filled_in(folder, text, cause):
    folder.write(b"x" * 65537, "large")
    error = folder.error(f"users:\n  u:\n    password: {text}", EMPTY="", BYTES="\udcff")
    assert error.startswith("routes.yaml:3:15: ")
    assert cause in error


def test_a_name_cannot_hold_a_variable(folder):
    assert "only in values" in folder.error("queues:\n  ${A}:", A="q")


@pytest.mark.parametrize("secret", ["p@ss/word", "a:b?c#d", "100%41", " é ", "x://y@z"])
def test_what_is_filled_into_a_login_is_taken_literally(folder, secret):
    found = url(folder, "crossdock://${S}:${S}@${HOST}:7/v", S=secret, HOST="hq")
    assert (found.user, found.password, found.host, found.port, found.vhost) == (secret, secret, "hq", 7, "v")


def test_a_typed_login_and_a_whole_url_are_percent_decoded(folder):
    text = "crossdock://u:p%40ss@hq"
    assert url(folder, text).password == url(folder, "${URL}", URL=text).password == "p@ss"


def test_without_secrets_they_are_listed_and_the_rest_is_checked(folder):
    text = """
        site: a
        users: {u: {password: "${file:absent}"}}
        remotes:
          whole: ${URL}
          part: crossdock://u:${PASSWORD}@hq:99999
        shovels:
          s: {from: {topic: a/+}, to: {remote: whole, key: "{2}"}}
        """
    report = folder.check(text, needs_secrets=False)
    missing = [(secret.kind, secret.name) for secret in report.missing]
    assert missing == [("file", str(folder.path / "absent")), ("variable", "URL"), ("variable", "PASSWORD")]
    assert [error.place.line for error in report.errors] == [5, 7]


def test_a_file_with_a_missing_secret_cannot_be_run(folder):
    report = folder.check("users: {u: {password: '${P}'}}", needs_secrets=False)
    assert (report.routes, report.errors) == (None, ())


@pytest.mark.parametrize(
    "text",
    [
        "users: {u: hunter2}",
        "users: {u:hunter2}",
        "users: {u: {password:hunter2}}",
        "users: {u: {password hunter2}}",
        "users: {u: {pasword=hunter2}}",
        "users: {u: {pasword: hunter2}}",
        "users: {u: {password: x,hunter2}}",
        "users: {u: {password: [hunter2]}}",
        "users: {u: {password: {hunter2}}}",
        "users: {u: {password: *hunter2}}",
        "users: {u: {password: &hunter2 }}",
        "users: {u: {password: !hunter2 }}",
        "users: {u: {password: @hunter2}}",
        'users: {u: {password: "hunter2}}',
        'users: {u: {password: "\\qhunter2"}}',
        "users: {u: {password: '${hunter2'}}",
        "users: {u: {password: hunter2, password: hunter2}}",
        "remotes: {r: 'crossdock://u:hunter2'}",
        "remotes: {r: 'crossdock://u:hunter2@'}",
        "remotes: {r: 'crosdock://u:hunter2@h'}",
        "remotes: {r: 'u:hunter2@h'}",
        "remotes: {r: 'crossdock://h?password=hunter2'}",
        "remotes: {r:crossdock://u:hunter2@h}",
        "store: postgresql://u:hunter2@h:0/db",
        "listen: {amqp: 'amqp://u:hunter2@h'}",
        "listen: {http: {origins: 'http://u:hunter2@h'}}",
        "shovels: {s: {from: {queue: a}, to: {remote: 'crossdock://u:hunter2@h', queue: b}}}",
        "shovels: {s: {from: {queue: a}, to: {remote: 'u:hunter2@h', queue: b}}}",
        "shovels: {s: {from: {queue: a}, to: {key: '{${S}}'}}}",
        "site: '${S}!'",
        "site: '${UNSET:-hunter2!}'",
        "include: ${S}",
        "queues: {q: {ttl: '${S}'}}",
        "queues: {q: {overflow: '${file:secret}'}}",
        "queues: {q: {bind: {exchange: '${S}'}}}",
        "queues: {q: {bind: {topic: '${S}.*'}}}",
    ],
)
def test_no_error_shows_a_secret(folder, text):
    folder.write("hunter2", "secret")
    errors = folder.errors(text, S="hunter2")
    assert errors
    assert "hunter2" not in str(errors)


def test_the_routes_can_be_logged(folder):
    routes = folder.load("""
        site: a
        users: {u: {password: hunter2}}
        remotes: {r: "crossdock://u:hunter2@hq/v"}
        shovels:
          s: {from: {queue: a}, to: {remote: r, queue: b}, headers: {token: hunter2}}
        """)
    assert "hunter2" not in repr(routes)
    assert str(routes.remotes["r"].urls[0]) == "crossdock://hq:15672/v"
