"""How long the topic index takes to match one key that the router has not cached.

python -m benchmarks.topics
"""

import json
import random
import time

from broker.model.topics import TopicTrie

_BINDINGS = 100_000


def measure(name: str, patterns: list[str], keys: list[str]) -> None:
    trie: TopicTrie[int] = TopicTrie()
    for number, pattern in enumerate(patterns):
        trie.add(pattern.encode(), number)
    encoded = [key.encode() for key in keys]
    began = time.process_time()
    matches = sum(len(trie.match(key)) for key in encoded)
    microseconds = (time.process_time() - began) / len(keys) * 1e6
    result = {
        "case": name,
        "bindings": len(patterns),
        "matches": matches // len(keys),
        "cpu_us": round(microseconds, 1),
    }
    print(json.dumps(result))


def main() -> None:
    rng = random.Random(0)
    devices = [rng.randrange(_BINDINGS) for _ in range(20_000)]
    measure("one for each device", [f"plant.d{n}.*" for n in range(_BINDINGS)], [f"plant.d{n}.temp" for n in devices])
    measure("full of #", [f"#.d{n}.#.temp.#" for n in range(_BINDINGS)], [f"a.b.d{n}.c.temp.x" for n in devices])
    measure("worst for backtracking", ["#.a." * 60 + "#.b"], ["a." * 126 + "c"] * 100)


if __name__ == "__main__":
    main()
