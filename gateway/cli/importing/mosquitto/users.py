"""Mosquitto's password and ACL files. Where a right cannot be said exactly, the user gets less."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Final, NamedTuple, Self

from broker.model.topic_syntax import TopicSyntax, to_key_pattern
from broker.model.topics import overlap, steps_of
from gateway.cli.importing.draft import Draft, Entry, read_input, unused
from gateway.cli.importing.mosquitto.conf import ConfLine, OptionBlock, find, lines_of, options_in
from gateway.cli.terminal import CommandError
from gateway.routes.password_hashes import read_hash

_ACCESS: Final = {
    "read": ("subscribe",),
    "write": ("publish",),
    "readwrite": ("publish", "subscribe"),
    "deny": (),
}


@dataclass(frozen=True, slots=True)
class ListenerLogins:
    """Who gets in through one listener, and with which rights."""

    allows_anonymous: bool
    needs_certificate: bool
    is_by_certificate: bool
    client_is_user: bool
    paths: tuple[str | None, ...]  # of the next two
    passwords: ConfLine | None = field(compare=False)
    acl: ConfLine | None = field(compare=False)
    unenforceable: tuple[ConfLine, ...]

    @classmethod
    def read(cls, options: OptionBlock, listener: OptionBlock, is_local_only: bool) -> Self:
        passwords, acl = options.take("password_file"), options.take("acl_file")
        needs_certificate = listener.switch("require_certificate")
        return cls(
            allows_anonymous=options.switch("allow_anonymous", is_local_only and not passwords),
            needs_certificate=needs_certificate,
            is_by_certificate=listener.switch("use_identity_as_username") and needs_certificate,
            client_is_user=listener.switch("use_username_as_clientid"),
            paths=tuple(line and line.value for line in (passwords, acl)),
            passwords=passwords,
            acl=acl,
            unenforceable=tuple(options.lines),
        )

    def admit_all_of(self, site: "ListenerLogins") -> bool:
        """Whether a listener with these loses nothing of its protection on a site that has those."""
        is_lenient = self.allows_anonymous >= site.allows_anonymous and self.client_is_user <= site.client_is_user
        # A site logs in by certificate on every listener that asks for one.
        agrees = not self.needs_certificate or self.is_by_certificate == site.is_by_certificate
        has_same_files = all(ours in (theirs, None) for ours, theirs in zip(self.paths, site.paths, strict=True))
        is_unchecked = self.passwords is None and not self.allows_anonymous
        knows_users = not is_unchecked or site.passwords is None
        return (
            is_lenient and agrees and has_same_files and knows_users and self.unenforceable in ((), site.unenforceable)
        )


class _Rule(NamedTuple):
    line: ConfLine
    access: str
    topic: str  # with our placeholders


def add_users(logins: ListenerLogins, is_loopback: bool, draft: Draft) -> None:
    for line in logins.unenforceable:
        draft.omit(str(line), "it may refuse clients or topics, and cannot be read, so no user was carried over")
    if logins.unenforceable:
        return
    if logins.allows_anonymous and is_loopback and not (logins.passwords or logins.acl or logins.needs_certificate):
        draft.may_be_open = True
        return
    acl = _Acl(logins, draft)
    users = draft.section("users")
    for name, login in _passwords(logins.passwords, draft) if logins.passwords else ():
        users[name] = login | ({"certificate": True} if logins.is_by_certificate else {}) | acl.grants(name)
    for name in (name for name in acl.by_user if name is not None and name not in users):
        if logins.is_by_certificate:
            users[name] = acl.grants(name)
        else:
            draft.omit(f"user {name}", "left out: it has rights in the ACL file, but no password")
    if logins.is_by_certificate:
        name = unused("certified", users)
        users[name] = acl.grants("")
        draft.section("auth")["certificate"] = {"otherwise": name}
    if logins.allows_anonymous:
        name = unused("anonymous", users)
        users[name] = acl.grants(None)
        draft.section("auth")["anonymous"] = name
        if not logins.passwords:
            draft.omit("unchecked logins", "a client that gives a name is refused unless that is under `users`")
    if logins.client_is_user:
        draft.omit("use_username_as_clientid", "a client keeps its id, but no user can take another's session")


def _passwords(line: ConfLine, draft: Draft) -> Iterator[tuple[str, Entry]]:
    path, seen = find(line, draft), set()
    for number, text in lines_of(path, read_input(path)):
        name, colon, secret = (part.strip() for part in text.partition(":"))
        if not colon or not name:
            raise CommandError(f"{path}:{number}: expected a user's name, a colon and a hash")
        if name in seen:
            raise CommandError(f"{path}:{number}: this user is listed twice")
        seen.add(name)
        try:
            read_hash(secret if secret.startswith("$") else "")
        except ValueError:
            draft.omit(f"user {name}, password", "it is not a $6$ or $7$ hash, so the password is a variable")
            yield name, {"password": draft.variable(f"{name}_password", f"the password of the user {name}")}
        else:
            yield name, {"password_hash": secret}


class _Acl:
    def __init__(self, logins: ListenerLogins, draft: Draft) -> None:
        self.by_user: dict[str | None, list[_Rule]] = defaultdict(list)  # None is a client without a name
        self._patterns: list[_Rule] = []
        self._draft = draft
        self._is_absent = logins.acl is None
        if logins.acl is None:
            return
        path, user = find(logins.acl, draft), None
        for line in options_in(path, read_input(path)):
            if line.option == "user":
                user = line.value
            elif line.option == "topic":
                self.by_user[user].append(_rule(line))
            elif line.option == "pattern":
                rule = _rule(line)
                topic = rule.topic.replace("%u", "{user}").replace(
                    "%c", "{user}" if logins.client_is_user else "{client}"
                )
                self._patterns.append(rule._replace(topic=topic))
            else:
                raise line.error("expected `user`, `topic` or `pattern`")

    def grants(self, user: str | None) -> Entry:
        """Every one is given, so that nothing but topics is granted. "" is a user that the file does not name."""
        if self._is_absent:
            return {"publish": {"topic": "#"}, "subscribe": {"topic": "#"}}
        patterns = [rule for rule in self._patterns if user is not None or "{user}" not in rule.topic]
        rules = [*self.by_user.get(user, ()), *patterns]
        denied = [rule for rule in rules if rule.access == "deny"]
        granted: dict[str, dict[str, None]] = {"publish": {}, "subscribe": {}}
        for rule in (rule for rule in rules if rule.access != "deny"):
            what = f"{rule.line}, for {'anonymous clients' if user is None else user or 'other certificates'}"
            if deny := next((each for each in denied if overlap(_steps(each, user), _steps(rule, user))), None):
                self._draft.omit(what, f"left out: there is no `deny`, and line {deny.line.number} denies a part of it")
            elif re.search(r"\{\w*\}", rule.line.value) or re.search(r"(?:^|/)%[uc](?:$|/)", rule.topic):
                self._draft.omit(what, "left out: the route file would read a part of its topic as a placeholder")
            else:
                for grant in _ACCESS[rule.access]:
                    granted[grant][rule.topic] = None
                if rule.topic[0] in "#+" and rule.access != "write":
                    self._draft.omit(str(rule.line), "a wildcard here also grants the site's own figures under $SYS")
        return {grant: {"topic": list(topics)} if topics else [] for grant, topics in granted.items()}


def _rule(line: ConfLine) -> _Rule:
    access, _, topic = line.value.partition(" ")
    if not topic:
        return _Rule(line, "readwrite", access)
    if access.lower() not in _ACCESS:
        raise line.error("expected read, write, readwrite or deny, and then a topic")
    if re.search(r"[^/]#|#.|[^/]\+|\+[^/]", topic := topic.strip()):
        raise line.error("a wildcard must be a whole level, and `#` the last; a comment needs a line of its own")
    return _Rule(line, access.lower(), topic)


def _steps(rule: _Rule, user: str | None) -> list[bytes]:
    """A level with a placeholder that is not known yet may be any."""
    topic = rule.topic.replace("{user}", user) if user else rule.topic
    levels = ("+" if re.search(r"\{(user|client)\}", level) else level for level in topic.split("/"))
    return steps_of(to_key_pattern("/".join(levels).encode(), TopicSyntax.TOPIC))
