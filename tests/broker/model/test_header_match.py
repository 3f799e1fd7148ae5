import random
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from broker.model.header_match import MATCH_MODES, HeaderIndex, headers_match

VALUES = [
    *(None, None, True, False, 0, 1, 1.0, 1.5, Decimal(1), Decimal("1.5"), float("nan"), 1 << 60, float(1 << 60)),
    *("1", "1.5", "", b"1", bytearray(b"1"), datetime.fromtimestamp(1, UTC), [], [1], [1.0], {}, {"k": [1]}),
    *([[[[[[1]]]]]], [[[[[[2]]]]]], {1}),
]


def naive(wanted, headers):
    def same(value, found):
        if isinstance(found, Decimal) and isinstance(value, str):
            return value == str(found)
        return value == found and isinstance(value, bool) == isinstance(found, bool)

    mode = wanted.get("x-match", "all")
    names = [name for name in wanted if name != "x-match" and ("with-x" in mode or not name.startswith("x-"))]
    results = [name in headers and (wanted[name] is None or same(wanted[name], headers[name])) for name in names]
    return any(results) if "any" in mode else all(results)


@pytest.mark.parametrize("seed", range(3))
def test_the_index_agrees_with_a_naive_matcher(seed):
    chance, index, bindings, found = random.Random(seed), HeaderIndex(), {}, 0

    def table():
        return {name: chance.choice(VALUES) for name in chance.sample(["a", "b", "c", "x-d"], chance.randrange(4))}

    for item in range(500):
        if bindings and chance.random() < 0.35:
            del bindings[gone := chance.choice(list(bindings))]
            index.remove(gone)
        else:
            bindings[item] = table() | chance.choice([{}, *({"x-match": mode} for mode in MATCH_MODES)])
            index.add(bindings[item], item)
        headers = table()
        expected = [item for item, wanted in bindings.items() if naive(wanted, headers)]
        assert index.match(headers) == expected, headers
        assert [item for item, wanted in bindings.items() if headers_match(wanted, headers)] == expected
        found += len(expected)
    assert found > 500
    for item in bindings:
        index.remove(item)
    assert not (index._root.children or index._root.entries or index._names)


@pytest.mark.parametrize(
    ("binding", "headers"),
    [
        (lambda n: {"kind": "reading", "unit": n}, {"kind": "reading", "unit": 507.0}),
        (lambda n: {"row": n // 40, "seat": n % 40}, {"row": 12, "seat": Decimal(27)}),
        (lambda n: {"x-match": "any", "from": n, "to": f"{n}"}, {"from": 507, "to": "507"}),
        (lambda n: {"x-match": "all-with-x", "x-unit": [n]}, {"x-unit": [507]}),
        (lambda n: {"x-match": "any-with-x", f"x-{n}": None}, {"x-507": "anything"}),
    ],
)
def test_a_message_is_compared_only_with_the_binding_that_takes_it(binding, headers):
    index = HeaderIndex()
    for number in range(1000):
        index.add(binding(number), number)
    assert index.match(headers) == [507]
    assert len(index.candidates(headers)) == 1
