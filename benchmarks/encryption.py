"""What encryption at rest costs: the site's CPU time for each message, and the time to change a store's key.

python -m benchmarks.encryption [--count N] [--size BYTES] [--rounds N]
"""

import argparse
import secrets
import tempfile
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from statistics import median

from benchmarks.load import Consumer, Publisher, drive
from benchmarks.usage import cpu_seconds
from broker.store.encryption.settings import AES, CHACHA
from tests.support.site import Site


def _routes(cipher: str | None, key: str, old_keys: str = "") -> str:
    encrypt = f", encrypt: {{key: k{key}, old_keys: [{old_keys}], cipher: {cipher}}}" if cipher else ""
    return f"store: {{url: store{encrypt}}}\n"


def _measure(cipher: str | None, count: int, size: int) -> dict[str, float]:
    key, figures = secrets.token_hex(16), {}
    with tempfile.TemporaryDirectory() as folder, closing(Site(Path(folder), _routes(cipher, key), ["amqp"])) as site:
        cpu = cpu_seconds(site.start().pid)
        with Publisher(site.port("amqp"), "q", size=size, window=5000) as publisher:
            drive(publisher, None, count)
        figures["µs to store"] = (cpu_seconds(site.pid) - cpu) / count * 1e6
        site.restart()
        plain_start = cpu_seconds(site.pid)
        if cipher:
            site.stop()
            site.rewrite(_routes(cipher, secrets.token_hex(16), f"k{key}"))
            gib = (site.folder / "store" / "store.db").stat().st_size / (1 << 30)
            figures["s/GiB to change the key"] = (cpu_seconds(site.start().pid) - plain_start) / gib
        cpu = cpu_seconds(site.pid)
        with Consumer(site.port("amqp"), "q") as consumer:
            drive(None, consumer, count)
        figures["µs to read back"] = (cpu_seconds(site.pid) - cpu) / count * 1e6
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--count", type=int, default=300_000, help="messages in each run (default: 300,000)")
    parser.add_argument("--size", type=int, default=256, help="bytes in each body (default: 256)")
    parser.add_argument("--rounds", type=int, default=3, help="runs to take the median of (default: 3)")
    options = parser.parse_args()
    runs = defaultdict(list)
    for _ in range(options.rounds):
        for cipher in (None, AES, CHACHA):
            runs[cipher or "plain"].append(_measure(cipher, options.count, options.size))
    for name, figures in runs.items():
        medians = (f"{median(run[what] for run in figures):.1f} {what}" for what in figures[0])
        print(f"{name}, in CPU time: {', '.join(medians)}")


if __name__ == "__main__":
    main()
