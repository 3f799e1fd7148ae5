"""Small changes to the trees of `shapes`, drawn from values that tend to break parsers and from the target's seeds."""

import re

from tests.fuzz.shapes import Deep, encode

NUMBERS = [0, 1, 2, 3, -1, -2, 10**12, 10**15, 10**18, 10**30, 10**400]
NUMBERS += [sign * (1 << bits) - less for bits in (7, 8, 16, 31, 32, 53, 63, 64) for less in (0, 1) for sign in (1, -1)]
TEXTS = [
    *"\0\n\r\t ./#+*>%\\:\"'${}[]()|,=&?-@~é²٣İ\ud800\u2028\x85\U0001f600",
    *[
        "\r\n",
        "..",
        "//",
        "%00",
        "%ff",
        "%2F",
        "%ed%a0%80",
        "${A}",
        "{key}",
        "{1}",
        "{0}",
        "nan",
        "inf",
        "1e999",
        "-0",
        "0x10",
        "1_0",
        "1.5",
        "base64:",
        "amq.",
        "$SYS",
    ],
    *("", "9" * 19, "9" * 400, "9" * 5000, "a" * 255, "é" * 128, "a" * 70_000, "a." * 3000, "#." * 100, "+/" * 2000),
    *("[" * 5000, "(" * 5000, "0001-01-01T00:00:00+23:59", "9999-12-31T23:59:59-23:59", "99999999999d"),
]
VALUES = [None, True, False, 0.5, -1.0, 1e308, float("inf"), float("nan"), [], {}, [[]], [None], [{}], b"\xff", b""]
VALUES += [Deep(levels, is_map) for levels in (20, 70, 400, 900, 30_000) for is_map in (False, True)]
_WORD = re.compile(rb"[\w$-]+")
_LONGEST = 200_000


class Mutator:
    def __init__(self, random, seeds):
        self._random = random
        self._steps = [step for seed in seeds for step in seed]
        self._words = sorted({word for step in self._steps for word in _WORD.findall(encode(step))}) or [b"a"]
        self._pairs = list(_pairs_in(seeds)) or [("a", 1)]

    def case(self, steps):
        """A list of shapes, with one to a few changes."""
        random, steps = self._random, list(steps)
        for _ in range(random.choice((1, 1, 2, 2, 3, 5))):
            at, roll = random.randrange(len(steps)), random.random()
            if roll < 0.08:
                steps.insert(at + 1, random.choice(self._steps))
            elif roll < 0.14:
                steps = self._reorder(steps) or steps
            elif roll < 0.22:
                steps[at] = self.damage(encode(steps[at]))
            else:
                steps[at] = self._shape(steps[at])
        return steps[:80]

    def damage(self, data):
        random = self._random
        at, roll = random.randint(0, len(data)), random.random()
        words = list(_WORD.finditer(data, max(at - 40, 0), at + 40))
        if roll < 0.45 and words:
            word = random.choice(words)
            new = encode(random.choice(NUMBERS)) if word[0].isdigit() and roll < 0.3 else self._piece()
            data = data[: word.start()] + new + data[word.end() :]
        elif roll < 0.6:
            data = data[:at] + self._piece() + data[at:]
        elif roll < 0.8:
            data = data[:at] + bytes([random.choice((0, 1, 127, 128, 255, random.randrange(256)))]) + data[at + 1 :]
        elif roll < 0.88:
            data = data[:at] + data[at + random.choice((1, 2, 4, 16, _LONGEST)) :]
        elif roll < 0.94:
            data = data[:at] + data[at : at + random.randint(1, 12)] * random.choice((1, 2, 50, 3000)) + data[at:]
        else:
            data = self._piece()
        return data[:_LONGEST]

    def value(self, value):
        """A free value with one change, most often at a leaf."""
        random = self._random
        roll = random.random()
        if isinstance(value, dict) and roll < 0.96:
            if not value or roll < 0.12:
                name, item = random.choice(self._pairs)
                return value | {self._text(name) if roll < 0.03 else name: item}
            name = random.choice(list(value))
            if roll < 0.18:
                return {other: item for other, item in value.items() if other != name}
            return value | {name: self.value(value[name])}
        if isinstance(value, list) and value and roll < 0.95:
            return self._reorder(value) if roll < 0.1 else self._one_of(value, self.value)
        if type(value) in (int, str, bytes) and roll < 0.65:
            return self._shape(value)
        if isinstance(value, bool) and roll < 0.6:
            return not value
        return random.choice(random.choice((VALUES, VALUES, NUMBERS, TEXTS)))

    def _shape(self, shape):
        random = self._random
        if isinstance(shape, int):
            return random.choice((random.choice(NUMBERS), shape ^ 1 << random.randrange(8), random.randrange(5)))
        if isinstance(shape, bytes):
            return self.damage(shape)
        if isinstance(shape, str):
            return self._text(shape)
        if isinstance(shape, list):
            if not shape:
                return [self._piece()]
            return self._reorder(shape) if random.random() < 0.06 else self._one_of(shape, self._shape)
        return *shape[:2], *self._one_of(shape[2:], self.value if shape[0] == "document" else self._shape)

    def _one_of(self, items, change):
        """Scalars are chosen less often than what holds many of them."""
        items = list(items)
        costs = [4 if isinstance(item, list | tuple | dict) else 1 for item in items]
        (at,) = self._random.choices(range(len(items)), costs)
        items[at] = change(items[at])
        return items

    def _reorder(self, items):
        items, at = list(items), self._random.randrange(len(items))
        item = items.pop(at) if self._random.random() < 0.6 else items[at]
        if self._random.random() < 0.6:
            items.insert(self._random.randint(0, len(items)), item)
        return items

    def _text(self, text):
        data = self.damage(encode(str(text)))
        try:
            return data.decode(errors="surrogatepass")
        except UnicodeDecodeError:
            return data.decode("latin-1")

    def _piece(self):
        return encode(self._random.choice(self._random.choice((TEXTS, TEXTS, self._words))))


def _pairs_in(tree):
    if isinstance(tree, dict):
        yield from tree.items()
        tree = list(tree.values())
    if isinstance(tree, list | tuple):
        for item in tree:
            yield from _pairs_in(item)
