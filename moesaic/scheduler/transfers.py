"""What the scheduler keeps for KV that travels, from one set of workers to the next."""

from moesaic.config.job import Job
from moesaic.config.kv_events import read_kv_events_config
from moesaic.protocol.steps import Capacity
from moesaic.scheduler import kv_imports
from moesaic.scheduler.cache_events import CacheEvents
from moesaic.scheduler.copies import CopyQueue
from moesaic.scheduler.fetching import FetchingGroup, Sources
from moesaic.scheduler.group import Group
from moesaic.scheduler.host_tier import HostTier
from moesaic.scheduler.rows import RowTable


class Transfers:
    def __init__(self, job: Job, counters: dict[str, int | float]) -> None:
        settings, groups = job.settings, job.layout.attn_dp_size
        self._settings, self._counters = settings, counters
        self.copies = CopyQueue(job.layout.attn_tp_size)
        self.hosts: dict[int, HostTier] = {}  # by DP group
        self.host_memory: list[list[str]] = [[]] * groups  # as the workers that are about to start name it
        self.imports = kv_imports.Imports(settings, self.copies, counters) if settings.imports_kv else None
        self.events = [CacheEvents() for _ in range(groups) if read_kv_events_config(settings.kv_events_config)]
        if settings.enable_hierarchical_cache:
            counters.update(host_cache_hit_tokens=0, host_cache_overlapped_tokens=0, host_cache_stored_tokens=0)
        if settings.imports_kv:
            counters.update(dict.fromkeys(kv_imports.COUNTERS, 0))

    @property
    def host_tier_size(self) -> tuple[int, int] | None:
        return (self.hosts[0].cache.pages, self.hosts[0].cache.snapshots) if self.hosts else None

    def make_group(self, index: int, capacity: Capacity, table: RowTable, share_prefixes: bool) -> Group:
        host, events = self.hosts.get(index), self.events[index] if self.events else None
        if capacity.host_pages and (host is None or host.memory != self.host_memory[index]):
            host = self.hosts[index] = HostTier(index, capacity, self.copies, self.host_memory[index])
            if events:
                events.lost("CPU")
                events.watch("CPU", host.cache, capacity.page_size)
        sources = Sources(self.copies, host, self.imports, events, self._counters)
        group = FetchingGroup(index, capacity, table, share_prefixes, sources)
        if events:
            events.watch("GPU", group.cache, capacity.page_size)
        return group

    def workers_lost(self) -> None:
        if self.imports is not None:
            self.imports.cancel_all()
        self.copies.abandon()
        for events in self.events:
            events.lost("GPU")

    def flush(self) -> None:
        for host in self.hosts.values():
            host.cache.flush()
        for events in self.events:
            events.cleared()
