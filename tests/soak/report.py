"""An outcome as text."""

from collections import Counter

from tests.soak import trends
from tests.soak.ledger import PROMISES

_SHOWN = ("lost", "repeated", "reordered")


def report(outcome):
    failures = outcome.failures()
    verdict = "\n".join(f"FAILED {each}" for each in failures) or "Every promise was kept."
    return "\n\n".join([_promises(outcome.tallies), _faults(outcome.dealt), _trends(outcome.samples), verdict])


def _promises(tallies):
    rows = [("Promise, and each path under it", "confirmed", *_SHOWN, "resent", "redelivered")]
    for promise in PROMISES:
        its = [tally for tally in tallies if tally.promise is promise]
        rows.append(_counts(f"{promise.path}: {promise.words}", promise, its))
        names = dict.fromkeys(tally.name for tally in its)
        rows += [_counts(f"  {name}", promise, [tally for tally in its if tally.name == name]) for name in names]
    return (
        _table(rows)
        + "\nThe promise allows what is in brackets. Publishers resent, and readers got again, by their own protocols."
    )


def _counts(title, promise, tallies):
    harms, outboxes = sum((tally.harms() for tally in tallies), Counter()), {tally.outbox for tally in tallies}
    return (
        title,
        f"{sum(outbox.confirmed for outbox in outboxes):,}",
        *(f"({harms[harm]:,})" if harm in promise.allows else f"{harms[harm]:,}" for harm in _SHOWN),
        f"{sum(outbox.resent for outbox in outboxes):,}",
        f"{sum(tally.redelivered for tally in tallies):,}",
    )


def _faults(dealt):
    lines = [f"{dealt.total()} faults"]
    for kind in sorted({kind for kind, _ in dealt}):
        targets = {target: count for (its_kind, target), count in sorted(dealt.items()) if its_kind == kind}
        lines.append(f"{sum(targets.values()):5} {kind}: " + ", ".join(f"{name} {n}" for name, n in targets.items()))
    return "\n".join(lines)


def _trends(samples):
    rows = [("10th percentile by quarter", "over", "1st", "2nd", "3rd", "4th", "peak", "trend")]
    for site, its in samples.items():
        for trend in trends.trends(its):
            is_count = trend.measure == "descriptors"
            values = [str(each) if is_count else f"{each / trends.MIB:.1f}" for each in (*trend.floors, trend.peak)]
            verdict = "grows" if trend.grows else "steady" if trend.is_judged else "too short"
            rows.append(
                (f"{site} {trend.measure}{'' if is_count else ', MiB'}", f"{trend.seconds:.0f} s", *values, verdict)
            )
    peaks = ", ".join(f"{site} {trends.most_memory(its) / trends.MIB:.1f}" for site, its in samples.items())
    return f"{_table(rows)}\nThe most memory of any process, in MiB: {peaks}"


def _table(rows):
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)]) for row in rows)
