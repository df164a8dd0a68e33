"""Where a job's experts are when it starts."""

from typing import NamedTuple, Self

import numpy as np

from moesaic.config.errors import ConfigError
from moesaic.config.job import Job
from moesaic.eplb import placement, statistics
from moesaic.eplb.files import parse_fields, read_fields
from moesaic.eplb.placement import Cluster, Placement
from moesaic.eplb.planner import plan
from moesaic.eplb.statistics import Statistics


def cluster_of(job: Job, nodes: int) -> Cluster:
    ranks, moe = job.layout.ep_size, job.model.moe
    if job.settings.eplb_policy == "global":
        return Cluster(ranks, 1 if ranks % nodes else nodes)
    if ranks % nodes or moe.groups % nodes:
        raise ConfigError(
            f"--eplb-policy hierarchical cannot share the model's {moe.groups} routing group(s) and --ep-size {ranks} "
            f"equally among {nodes} nodes. Use --eplb-policy global."
        )
    return Cluster(ranks, nodes, moe.groups)


def _location(job: Job) -> str | None:
    """SGLang's default is "trivial": the experts in order."""
    return None if job.settings.init_expert_location == "trivial" else job.settings.init_expert_location


class ExpertLayout(NamedTuple):
    placement: Placement
    cluster: Cluster
    direct: bool  # slot n holds expert n for good, so routers need no table

    @classmethod
    def of(cls, job: Job, nodes: int = 1, placement: Placement | None = None) -> Self:
        """By default the experts are in order."""
        model, settings, slots = job.model, job.settings, job.routed_slots
        if redundant := settings.ep_num_redundant_experts:
            try:
                Cluster(job.layout.ep_size).check(model.moe.experts, model.moe.experts + redundant)
            except ConfigError as error:
                raise ConfigError(f"--ep-num-redundant-experts {redundant}: {error}") from None
        direct = slots == model.moe.experts and not (settings.enable_eplb or _location(job))
        return cls(
            placement or Placement.in_order(len(model.layers), model.moe.experts, slots), cluster_of(job, nodes), direct
        )

    @classmethod
    def at_start(cls, job: Job, nodes: int) -> Self:
        expert_layout, path = cls.of(job, nodes), _location(job)
        if (
            not path and expert_layout.cluster.groups and not expert_layout.direct
        ):  # slots in order may cut a group in two
            no_loads = np.zeros((len(job.model.layers), job.model.moe.experts))
            return expert_layout._replace(placement=plan(no_loads, expert_layout.cluster, job.routed_slots))
        try:
            return (
                expert_layout._replace(placement=_from_file(job, path, expert_layout.cluster))
                if path
                else expert_layout
            )
        except ConfigError as error:
            raise ConfigError(f"--init-expert-location: {error}") from None


def _from_file(job: Job, path: str, cluster: Cluster) -> Placement:
    """As in SGLang, JSON may stand in the path's place."""
    layers, experts = len(job.model.layers), job.model.moe.experts
    if path.lstrip().startswith("{"):
        fields, path = parse_fields(path.encode(), "the text"), "the text"
    else:
        fields = read_fields(path)
    if placement.KEY in fields:
        given = Placement.parse(fields[placement.KEY], f"{placement.KEY} in {path}", layers, experts)
        if given.slots != job.routed_slots:
            raise ConfigError(
                f"{path} has {given.slots} slots per layer, but this job has {job.routed_slots}. "
                f"Use --ep-num-redundant-experts {given.slots - experts}, with an --ep-size that divides {given.slots}."
            )
        return given
    if statistics.KEY not in fields:
        raise ConfigError(f"{path} has neither a placement ({placement.KEY!r}) nor loads ({statistics.KEY!r}).")
    loads = Statistics.parse(fields, path).loads
    if loads.shape != (layers, experts):
        raise ConfigError(
            f"{path} has loads for {len(loads)} layers of {loads.shape[1]} experts, "
            f"but the model has {layers} layers of {experts} experts, counting dense layers."
        )
    return plan(loads, cluster, job.routed_slots)
