"""Interest that an AMQP binding cannot say exactly is widened, never narrowed."""

import pytest
from msgspec import msgpack

from adapters.amqp.remote.federated_exchange import MAX_BINDINGS, BindingMirror
from adapters.amqp.tables import decode_table
from adapters.link.control import InterestChange
from broker.model.federation import InterestPath
from broker.model.settings import Federating

HERE = (InterestPath(("here",)),)


def mirrored(selectors, patterns=(), is_direct=False):
    mirror = BindingMirror("here", "events", Federating(patterns), is_direct, set())
    mirror.take(InterestChange(dict.fromkeys(selectors, HERE), True))
    return mirror.bindings()


@pytest.mark.parametrize(
    ("pattern", "key"), [(b"a." + b"b" * 254, b"#"), (b"a.\xff", b"#"), (b"a.#.b.#.c.#", b"a.#"), (b"a.\0#", b"a.#")]
)
def test_a_key_that_is_not_fit_to_send(pattern, key):
    assert [binding.key for binding in mirrored([b"t" + pattern])] == [key]


def test_any_condition_on_an_x_header_binds_everything():
    (binding,) = mirrored([b"h" + msgpack.encode({"x-match": "any-with-x", "x-kind": "a", "size": 3})])
    assert list(decode_table(binding.table)) == ["x-bound-from"]


def test_too_many_become_the_pattern_except_on_a_direct_exchange():
    selectors = [b"teu.%d" % number for number in range(MAX_BINDINGS + 1)]
    assert [binding.key for binding in mirrored(selectors, (b"eu.#",))] == [b"eu.#"]
    assert len(mirrored(selectors, (b"eu.#",), is_direct=True)) == len(selectors)
