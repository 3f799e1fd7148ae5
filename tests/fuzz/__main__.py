"""`python -m tests.fuzz [TARGET...] --seconds N --seed N`, or `--replay FILE`. See docs/fuzzing.md."""

import argparse
import ast
import pickle
import re
import sys
from pathlib import Path

from tests.support.build import BUILD, PROJECT


def main():
    sys.path.insert(0, str(BUILD.resolve()))
    from broker.queues import queue
    from tests.fuzz.engine import fuzz
    from tests.fuzz.targets import TARGETS

    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description="Fuzz crossdock's parsers.")
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"by default all: {' '.join(TARGETS)}")
    parser.add_argument("--seconds", type=float, default=10, help="of CPU, for each target (10)")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--folder", type=Path, default=PROJECT / ".venv/fuzz", help="for the corpus and the findings")
    parser.add_argument("--replay", type=Path, metavar="FILE", help="run one saved finding")
    options = parser.parse_args()
    if unknown := set(options.targets) - set(TARGETS):
        parser.error(f"no such target: {', '.join(sorted(unknown))}")
    if options.replay:
        name, steps = ast.literal_eval(options.replay.read_text())
        findings = fuzz(TARGETS[name]._replace(seeds=[steps]), options.seed).findings
        print("\n".join(f"{each.place}\n{each.details}" for each in findings.values()) or "it passes")
        return bool(findings)

    is_plain, total = queue.__file__.endswith(".py"), 0
    options.folder.mkdir(parents=True, exist_ok=True)
    print(f"the {'plain' if is_plain else 'compiled'} build, seed {options.seed}")
    for name in options.targets or TARGETS:
        kept = options.folder / f"{name}.corpus"
        corpus = pickle.loads(kept.read_bytes()) if kept.exists() else []
        outcome = fuzz(TARGETS[name], options.seed, seconds=options.seconds, corpus=corpus, guided=is_plain)
        kept.write_bytes(pickle.dumps(corpus + outcome.corpus))
        reach = f"{outcome.lines:6} lines" if is_plain else ""
        print(f"{name:18}{outcome.inputs:8} inputs{reach}{len(outcome.findings):3} findings", flush=True)
        for finding in outcome.findings.values():
            file = options.folder / f"{name}-{re.sub(r'[^A-Za-z0-9]+', '-', finding.place)[:100]}.finding"
            remarks = "".join(f"# {ascii(line)[1:-1][:300]}\n" for line in finding.details.splitlines())
            file.write_text(f"{remarks}{(name, finding.steps)!r}\n")
            print(f"  {finding.place}: {file}", flush=True)
            total += 1
    return bool(total)


if __name__ == "__main__":
    sys.exit(main())
