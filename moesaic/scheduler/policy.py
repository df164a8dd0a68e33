"""The choices that need a view of all DP groups: where a request goes, and when prompts run."""

from moesaic.scheduler.group import Group
from moesaic.scheduler.sequence import Sequence

# Routing costs are in prompt tokens. `benchmarks/scheduler.py routing` shows what these weights achieve.
REQUEST_COST = 128  # for each request that a group already has
BACKLOG_COST = (
    0.25  # for each token queued ahead: below 1, since moving away from a cache adds work and waiting does not
)
QUEUE_COST = 4096  # for each request, this one included, that must wait for another to end

PREFILL_GAP = 12  # decode steps between steps that prefill on a minority of the groups


def route(sequence: Sequence, groups: list[Group], page_size: int) -> Group:
    """The group where the request costs least. A hot prefix spills to other groups as its own fills up."""
    if sequence.pinned_group is not None or len(groups) == 1:
        return groups[sequence.pinned_group or 0]
    keys = sequence.reusable_keys(page_size)

    def cost(group: Group) -> tuple[float, int]:
        saved = group.expected_hit(keys)
        queued = len(group.waiting) + 1
        room = (group.cache.available - len(group.running)) * page_size
        if not group.out_of_pages and group.backlog + len(sequence) - saved <= room:
            queued = max(0, queued - len(group.free_rows))
        load = REQUEST_COST * (len(group.running) + group.fetching + len(group.waiting)) + BACKLOG_COST * group.backlog
        return load + QUEUE_COST * queued - saved, group.cache.cached

    return min(groups, key=cost)


def should_prefill(groups: list[Group], decode_steps: int) -> bool:
    """Whether prompts join a step that has decodes.

    All ranks meet in every MoE layer, so one group's prompt makes the step slow for all. Prompts that arrive soon
    after such a step therefore wait a little, and share the next one.
    """
    if decode_steps >= PREFILL_GAP or any(group.prefilling is not None for group in groups):
        return True
    return 2 * sum(group.can_admit for group in groups) > len(groups)
