"""The three spellings, and key templates."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from broker.model.topic_syntax import TopicSyntax, to_key_pattern
from gateway.routes.model import Pattern, Template
from gateway.routes.template import KeyRenderer


def bound(item):
    return f"queues: {{q: {{bind: {{{item}}}}}}}"


def shovel(source, template):
    return f"exchanges: {{out: topic}}\nshovels: {{s: {{from: {{{source}}}, to: {{exchange: out, {template}}}}}}}"


@pytest.mark.parametrize(
    ("item", "key"),
    [
        ("key: sensors.*.temp", b"sensors.*.temp"),
        ("topic: sensors/+/temp", b"sensors.*.temp"),
        ("subject: sensors.*.temp", b"sensors.*.temp"),
        ("key: '#.temp'", b"#.temp"),
        ("topic: 'a/#'", b"a.#"),
        ("subject: a.>", b"a.*.#"),
        ("topic: fw/1.2/+", b"fw.1/2.*"),
        ("key: c++", b"c++"),
    ],
)
def test_a_pattern_alone_binds_to_the_shared_exchange(folder, item, key):
    (binding,) = folder.load(bound(item)).vhosts["/"].bindings
    assert (binding.source, binding.key) == ("amq.topic", key)


@pytest.mark.parametrize(
    ("item", "cause"),
    [
        ("topic: sensors.*", "did you mean `topic: sensors/+` or `key: sensors.*`?"),
        ("key: 'sensors/#'", "did you mean `key: sensors.#` or `topic: sensors/#`?"),
        ("key: sensors.>", "did you mean `key: sensors.#` or `subject: sensors.>`?"),
        ("subject: 'sensors.#'", "did you mean `subject: sensors.>` or `key: sensors.#`?"),
        ("topic: sensors/*", "did you mean `topic: sensors/+`?"),
        ("topic: 'a/#/b'", "before its last level"),
        ("subject: a.>.b", "before its last level"),
        ("topic: a/b+", "not a whole level"),
        ("subject: a..b", "empty level"),
        ("key: ''", "the value is empty"),
        ("key: a, topic: b", "only one of"),
    ],
)
def test_a_bad_pattern(folder, item, cause):
    assert cause in folder.error(bound(item))


@pytest.mark.parametrize(
    ("item", "cause"),
    [
        ("key: sensor*", "only a whole level"),
        ("exchange: amq.direct, key: a.*", "has no wildcards"),
        ("exchange: amq.direct", "only messages with an empty key"),
        ("exchange: amq.fanout, key: a", "has no effect"),
    ],
)
def test_a_pattern_that_does_not_do_what_it_seems_to(folder, item, cause):
    assert cause in folder.warning(bound(item))


@pytest.mark.parametrize(
    ("source", "template", "key", "rendered"),
    [
        ("queue: q", "key: '{site}.{key}'", "a.b", "here.a.b"),
        ("queue: q", "topic: 'v1.0/{key}'", "a.b", "v1/0.a.b"),
        ("queue: q", "key: '{{{key}}}'", "a", "{a}"),
        ("queue: q", "key: '{key}.5%.{key}'", "%b", "%b.5%.%b"),
        ("queue: q", "key: '5%b.{site}'", "a", "5%b.here"),
        ("queue: q", "key: fixed", "a", "fixed"),
        ("key: '*.#'", "key: 'out.{1}'", "a", "out.a"),
        ("topic: 'a/+/#'", "topic: '{2}/x-{1}'", "a.b.c.d", "c.d.x-b"),
        ("topic: 'a/#'", "key: 'out.{1}.end'", "a", "out.end"),
        ("subject: a.*.>", "subject: '{2}.{1}'", "a.b.c.d", "c.d.b"),
        ("key: '#.x.#'", "key: '{1}-{2}'", "a.x.b.x.c", "a-b.x.c"),
        ("key: [a.*, '*.b']", "key: '{1}'", "c.b", "c"),
    ],
)
def test_templates(folder, source, template, key, rendered):
    found = folder.load(shovel(source, template)).shovels["s"]
    renderer = KeyRenderer(found.destination.template, found.source.patterns)
    assert renderer.render(key.encode(), "here") == rendered.encode()


@pytest.mark.parametrize(
    ("source", "template", "cause"),
    [
        ("queue: q", "key: '{kye}'", "unknown placeholder `{kye}`; did you mean `{key}`?"),
        ("queue: q", "key: '{0}'", "unknown placeholder"),
        ("queue: q", "key: '{key'", "unmatched `{`"),
        ("queue: q", "key: '{1}'", "the source has no pattern"),
        ("key: a.*", "key: '{2}'", "the source's pattern has 1"),
        ("subject: a.>", "key: '{2}'", "the source's pattern has 1"),
        ("key: [a.*, b]", "key: '{1}'", "one of the source's patterns has none"),
        ("topic: a.*", "key: '{1}'", "another spelling"),
        ("queue: q", "topic: 'a/#'", "cannot hold a wildcard"),
        ("queue: q", "subject: 'a b'", "cannot hold a space"),
        ("queue: q", f"key: {'x' * 256}", "longer than 255 bytes"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_template(folder, source, template, cause):
    assert cause in folder.error(shovel(source, template))


def test_a_placeholder_in_doubled_braces_is_warned_of(folder):
    assert "doubled braces" in folder.warning(shovel("queue: q", "key: 'a.{{ key }}'"))


def reference_captures(pattern, words):
    """Tries every split, shortest first. None if the words do not match."""
    if not pattern:
        return None if words else []
    first = pattern[0]
    least, most = {"#": (0, len(words)), ">": (1, len(words))}.get(first, (1, min(1, len(words))))
    is_wildcard = first in ("*", "+", "#", ">")
    for taken in range(least, most + 1):
        if (is_wildcard or words[0] == first) and (rest := reference_captures(pattern[1:], words[taken:])) is not None:
            return [".".join(words[:taken]), *rest] if is_wildcard else rest
    return None


@st.composite
def patterns_and_keys(draw):
    spelling = draw(st.sampled_from(TopicSyntax))
    inner, last = {"key": ("ab*#", "ab*#"), "topic": ("ab+", "ab+#"), "subject": ("ab*", "ab*>")}[spelling.value]
    pattern = [*draw(st.lists(st.sampled_from(inner), max_size=5)), draw(st.sampled_from(last))]
    word = st.sampled_from(["a", "b", "cc", ""])
    # Keys grown from the pattern mostly match it, which random ones seldom do.
    words = []
    for level in pattern:
        count = draw(st.integers(0, 3)) if level in "#>" else draw(st.sampled_from([1] * 10 + [0, 2]))
        words += [level if level in "ab" and count == 1 else draw(word) for _ in range(count)]
    return spelling, pattern, [] if words == [""] else words


@settings(max_examples=500, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
@given(patterns_and_keys())
def test_wildcards_capture_what_a_plain_search_finds(case):
    spelling, levels, words = case
    text = ("/" if spelling is TopicSyntax.TOPIC else ".").join(levels)
    count = sum(level not in "ab" for level in levels)
    template = Template("".join(f"({{{n + 1}}})" for n in range(count)))
    renderer = KeyRenderer(template, [Pattern(text, spelling, to_key_pattern(text.encode(), spelling))])
    expected = reference_captures(levels, words) or [""] * count
    assert renderer.render(".".join(words).encode(), "here").decode() == "".join(f"({each})" for each in expected)


def test_a_pattern_full_of_hashes_does_not_backtrack():
    text = "#.a." * 60 + "b"
    renderer = KeyRenderer(Template("({1})"), [Pattern(text, TopicSyntax.KEY, text.encode())])
    assert renderer.render(b"x." + b"a." * 120 + b"c", "here") == b"()"
    assert renderer.render(b"x." + b"a." * 120 + b"b", "here") == b"(x)"
