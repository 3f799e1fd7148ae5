"""Every story by name. A story and a seed make one run, always the same."""

from tests.simulation import copies, exchanges, lines, queues, restores, turns

STORIES = {
    "exchanges": exchanges.story(),
    "hops": exchanges.story(shapes=["kite"], retains=False, limits_hops=True, forgets=False, is_wide_open=True),
    "retained": exchanges.story(retains=True, limits_hops=False, forgets=False),
    "forgetting": exchanges.story(shapes=["ring", "mesh"], retains=False, limits_hops=False, forgets=True),
    "shovels": queues.shovels,
    "half-open": queues.shovels_on_half_open_lines,
    "queues": queues.federated_queues,
    "disks": queues.full_disks,
    "slow": lines.slow_lines,
    "slowing": lines.slowing_line,
    "receiver": restores.story("receiver"),
    "relay": restores.story("receiver", is_relayed=True),
    "long-refill": restores.long_refill,
    "sender": restores.story("sender"),
    "slow-sender": restores.story("sender", is_slow=True),
    "rival": restores.story("sender", has_rival=True),
    "undone": restores.story("sender", is_undone=True),
    "both": restores.story("both"),
    "either": restores.story("either"),
    "parked": turns.parked,
    "diverted": turns.parked_in_a_refill,
    "return": turns.return_to_an_undone_past,
    "losses": turns.losses,
    "settings": restores.settings,
    "copies": copies.copies,
}


def how_to_rerun(story, seed):
    return f"python -m tests.simulation {story} {seed}"
