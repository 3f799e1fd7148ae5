"""Times, sizes and counts as people read them."""

from typing import Final

_SIZES: Final = ("B", "KiB", "MiB", "GiB", "TiB")
MILLISECONDS: Final = {"d": 86_400_000, "h": 3_600_000, "m": 60_000, "s": 1000, "ms": 1}


def span(seconds: float) -> str:
    if seconds < 9.95:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d{hours:02}h"
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{rest:02}s" if minutes else f"{rest}s"


def duration(milliseconds: int) -> str:
    """Exact, as a route file has it."""
    if not milliseconds:
        return "0s"
    return next(f"{milliseconds // each}{unit}" for unit, each in MILLISECONDS.items() if not milliseconds % each)


def size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, len(_SIZES) - 1)
    return f"{count / 1024**power:.1f} {_SIZES[power]}" if power else f"{count} B"


def exact_size(count: int) -> str:
    """As a route file has it."""
    power = max(power for power in range(len(_SIZES)) if not count % 1024**power)
    return f"{count // 1024**power}{_SIZES[power]}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
