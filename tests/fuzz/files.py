"""Targets that read a file: the route file, what `import` takes, and backups."""

import io
import json
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

import yaml

from broker.store import StoreError
from gateway.backups import formats
from gateway.cli.importing.draft import finish, read_input
from gateway.cli.importing.mosquitto.convert import from_mosquitto
from gateway.cli.importing.rabbitmq.convert import from_rabbitmq
from gateway.cli.terminal import CommandError
from gateway.routes import loader
from tests.fuzz import rig
from tests.fuzz.engine import Target
from tests.fuzz.shapes import as_json, number, sized
from tests.support.build import PROJECT

_SAMPLES = PROJECT / "tests/gateway/cli/importing/samples"


def route_file(steps):
    Path("routes.yaml").write_bytes(b"".join(steps))
    report = loader.check("routes.yaml", {"A": "a"}, needs_secrets=False)
    assert report.routes or report.errors or report.missing, "refused without a cause"
    return [str(each) for each in (*report.errors, *report.warnings)]


def _documented_files():
    """Each as text, and as JSON, which is YAML too and whose values can change their type."""
    for page in sorted(PROJECT.glob("docs/**/*.md")):
        for text in re.findall(r"(?ms)^```yaml\n(.*?)^```", page.read_text()):
            yield text.splitlines(keepends=True)
            with suppress(yaml.YAMLError):
                yield [as_json(yaml.load(text, yaml.CBaseLoader))]


def _import(convert, name):
    with suppress(CommandError):
        return finish(convert(Path(name), read_input(Path(name))), name).encode()


def mosquitto(steps):
    for name, step in zip(("mosquitto.conf", "acl", "passwords", "conf.d/a.conf"), steps, strict=False):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(step)
    return _import(from_mosquitto, "mosquitto.conf")


def definitions(steps):
    Path("definitions.json").write_bytes(steps[0])
    return _import(from_rabbitmq, "definitions.json")


def backup_stream(steps):
    with suppress(StoreError):
        return list(formats.Reader(io.BufferedReader(io.BytesIO(b"".join(steps))).read).changes())


@cache
def _sound_backup():
    async def rows():
        await rig.stop(site := await rig.start())
        return dict(site.store.scan(0, 1 << 63))

    with rig.fresh_loop() as loop:
        writer = formats.Writer()
        stream = formats.OPENING + writer.rows(loop.run_until_complete(rows())) + writer.close("hub", "now", "")
    formats.save(formats.Reader(io.BytesIO(stream).read), Path("sound"))
    return Path("sound").read_bytes()


def backup_file(steps):
    """A step is two bytes that choose a place among those in use, and what to write there."""
    data = bytearray(_sound_backup())
    used = [found.start() for found in re.finditer(rb"[^\0]", data)]
    for step in steps:
        at = used[int.from_bytes(step[:2]) % len(used)]
        data[at : at + len(step[2:])] = step[2:]
    Path("backup").write_bytes(data)
    with suppress(StoreError), formats.opened(Path("backup")) as backup:
        backup.verify()
        return backup.manifest


_MOSQUITTO = [_SAMPLES / "mosquitto.conf", _SAMPLES / "acl", _SAMPLES / "passwords", *_SAMPLES.glob("conf.d/*.conf")]
_CLOSING = as_json(site="a", taken_at="now", digest="0", error="")
TARGETS = {
    "route-file": Target(route_file, list(_documented_files())),
    "mosquitto-conf": Target(mosquitto, [[each.read_text().splitlines(keepends=True) for each in _MOSQUITTO]]),
    "definitions": Target(definitions, [[as_json(json.loads((_SAMPLES / "definitions.json").read_text()))]]),
    "backup-stream": Target(
        backup_stream, [[formats.OPENING, [number(8, 1), sized(4, "a")], [number(8, -1), sized(4, _CLOSING)]]]
    ),
    "backup-file": Target(backup_file, [[[number(2, at), b"a"]] for at in range(0, 1000, 29)] + [[b""]]),
}
