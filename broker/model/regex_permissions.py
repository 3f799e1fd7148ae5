"""Rights in RabbitMQ's form: regular expressions on names and keys.

RE2 matches them, in time that is linear in the name, so no expression and no name can hold up the site.
"""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Final

from msgspec import Struct

from broker.model.identity import Grants

MAX_EXPRESSION_BYTES: Final = 8192
_MEMORY_EACH: Final = 1 << 20
_CACHED_EXPRESSIONS: Final = 1024
_EVERYTHING: Final = frozenset({".*", "^.*", ".*$", "^.*$"})
_VARIABLE: Final = re.compile(r"\{(username|vhost|client_id)\}")
_TOKEN: Final = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|.", re.DOTALL)
_NOWHERE: Final = re.compile(r"\^\((?:\?:)?\(\?!([^()]*)\)\.\)\*\$")

Matcher = Callable[[bytes], bool]


class Permission(Struct, frozen=True):
    """The expressions for the names that a user may configure, write and read. It is stored as it is."""

    configure: str
    write: str
    read: str

    def is_everything(self) -> bool:
        return all(map(matches_everything, (self.configure, self.write, self.read)))


class TopicPermission(Struct, frozen=True):
    """The expressions for the keys that a user may write and read on one topic exchange. It is stored as it is."""

    exchange: str
    write: str
    read: str


class RegexPermissions(Grants, frozen=True):
    """One user's rights in the one vhost of `vhosts`, in place of the globs."""

    names: Permission = Permission("", "", "")
    topics: tuple[TopicPermission, ...] = ()


def matches_everything(expression: str) -> bool:
    return expression in _EVERYTHING


@lru_cache(_CACHED_EXPRESSIONS)
def matcher(expression: str) -> Matcher:
    """It searches, and an empty one matches nothing, as on RabbitMQ. Raises ValueError."""
    if len(expression.encode()) > MAX_EXPRESSION_BYTES:
        raise ValueError(f"it is longer than {MAX_EXPRESSION_BYTES} bytes")
    if not expression or matches_everything(expression):
        return lambda _: bool(expression)
    # RE2 cannot look ahead, but these two ways of saying "all but" are common, and need only a second search.
    if found := _NOWHERE.fullmatch(expression):
        within = _search(found[1])
        return lambda text: not within(text)
    exceptions, rest = _leading_exceptions(expression)
    if not exceptions:
        return _search(expression)
    excepted, wanted = _search(f"^(?:{'|'.join(exceptions)})"), _search(f"^{rest}")
    return lambda text: wanted(text) and not excepted(text)


def expanded(expression: str, user: str, vhost: str, client: str) -> str:
    """With the variables of a topic permission filled in. One that the session lacks matches nothing."""
    values = {"username": user, "vhost": vhost, "client_id": client}

    def literal(found: re.Match[str]) -> str:
        value = values[found[1]].encode(errors="surrogatepass")
        return "(?:" + ("".join(f"\\x{byte:02x}" for byte in value) or r"[^\x00-\xff]") + ")"

    return _VARIABLE.sub(literal, expression)


def _leading_exceptions(expression: str) -> tuple[list[str], str]:
    """`^(?!a)(?!b)c` as `a` and `b`, and `c`."""
    if not expression.startswith("^(?!"):
        return [], expression
    exceptions: list[str] = []
    depth, start = 0, 1
    for token in _TOKEN.finditer(expression, 1):
        depth += (token[0] == "(") - (token[0] == ")")
        if depth == 0 and token[0] == "|":
            return [], expression  # the exceptions hold for only one of the alternatives
        if depth == 0 and token[0] == ")" and expression.startswith("(?!", start):
            exceptions.append(expression[start + 3 : token.start()])
            start = token.end()
    return exceptions, expression[start:]


def _search(expression: str) -> Matcher:
    import re2

    options = re2.Options()
    options.encoding = re2.Options.Encoding.LATIN1  # byte by byte, as a key need not be text
    options.max_mem, options.log_errors, options.never_capture = _MEMORY_EACH, False, True
    try:
        search = re2.compile(expression.encode(), options).search
    except re2.error as error:
        cause = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
        hint = "back-references and look-around are not supported, except in `^(?!…)…` and `^((?!…).)*$`"
        raise ValueError(
            f"{cause[:200]}; {hint}" if re.search(r"\(\?<?[=!]|\\\d", expression) else cause[:200]
        ) from None
    return lambda text: search(text) is not None
