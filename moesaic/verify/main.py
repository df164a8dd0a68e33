"""What each rank does for `moesaic verify`, and what the user is told."""

import gc
from collections.abc import Sequence

import torch
from msgspec.structs import replace
from torch.distributed import Store

from moesaic.config.errors import ConfigError
from moesaic.config.job import Job, RankPlacement
from moesaic.config.model import ModelSpec
from moesaic.verify.compressed import CompressedReference
from moesaic.verify.drafts import record_drafts, with_drafts
from moesaic.verify.judging import Finding, judge
from moesaic.verify.mtp import MTP_STAGES, MtpProbe, judge_mtp
from moesaic.verify.probe import Probe
from moesaic.verify.recording import record
from moesaic.verify.reference import Reference
from moesaic.verify.script import CHUNK, PHASES, Script
from moesaic.verify.selections import any_indexer, with_checked_top_k
from moesaic.worker.main import load_runner
from moesaic.worker.speculation.mtp_drafter import MtpDrafter
from moesaic.worker.startup.loading import open_source

TEXT = (
    "The ferry left the north quay at 6:45, ten minutes late, with 212 passengers and a crate of bees. Nobody had "
    "asked why the bees were travelling. «Elles rentrent chez elles», said the purser, and stamped the form.\n\n"
    "def crossing_minutes(distance_km: float, knots: float) -> float:\n"
    "    if knots <= 0:\n        raise ValueError('the ferry must move')\n"
    "    return 60 * distance_km / (1.852 * knots)\n\n"
    "渡轮每天早上从北码头出发，天气好的时候，四十分钟就能到达对岸。 Bei Nebel dauert die Überfahrt doppelt so lange.\n"  # noqa: RUF001
    "If the tide runs at $v$ across a channel of width $w$, a boat of speed $u > v$ needs $t = w / \\sqrt{u^2 - v^2}$. "
    "For w = 9 km, u = 25 km/h and v = 7 km/h, that is 22.5 minutes.\n"
    '{"vessel": "Marram", "berth": 3, "delayed": true, "cargo": ["post", "flour", "bees"]}\n'
    "Question: what should a passenger do on hearing seven short blasts? Answer: go to the muster station."
)


def as_verified(job: Job) -> Job:
    """Experts on several ranks are moved whatever the flags say, and with overlap even these small steps are split."""
    if job.model.ratios and job.model.all_layers != job.model.layers:
        raise ConfigError(
            "verify has no reference for DeepSeek-V4's MTP layer or DSpark. "
            "With --speculative-algorithm NGRAM it checks how the model verifies drafts."
        )
    rebalances = job.settings.enable_eplb or job.layout.ep_size > 1
    settings = replace(job.settings, enable_eplb=rebalances, tbo_min_tokens=0, disable_radix_cache=False)
    return replace(job, settings=settings, model=with_checked_top_k(job.model))


def verify_rank(job: Job, this_rank: RankPlacement, store: Store, text: Sequence[int]) -> list[Finding]:
    job = as_verified(job)
    with torch.inference_mode():
        runner, capacity = load_runner(job, this_rank, store)
        script = Script.for_capacity(capacity, job.settings.enable_eplb)
        groups, cache_dtype = runner.decoder.groups, runner.decoder.layers[0].attention.kv_dtype
        kernels = runner.decoder.kernels
        probe = Probe(runner.decoder, 2 * CHUNK)  # with room for a graph's padding
        drafter = runner.speculation.drafter if runner.speculation else None
        mtp_probe = MtpProbe(drafter.predictor) if isinstance(drafter, MtpDrafter) else None
        recording = record(runner, capacity, script, probe, text)
        drafts = record_drafts(runner, capacity, (probe, mtp_probe), text) if job.settings.drafts else None
        runner.batches.dispatchers.close()
        del runner, drafter, probe, mtp_probe  # the reference works in the memory that the engine had
        gc.collect()
        _, positions, phases = script.tokens(kernels.device)
        source, visible = open_source(job, kernels.device), script.visible(kernels.device)
        if drafts:
            recording, positions, phases, visible = with_drafts(recording, positions, phases, visible, drafts[0])
        kind = CompressedReference if job.model.ratios else Reference
        reference = kind(job.model, source, positions, visible, kernels.dtype, cache_dtype, kernels.quantizes)
        findings = judge(reference, recording, groups, phases)
        return findings + judge_mtp(reference, drafts[0], drafts[1], groups) if drafts and drafts[1] else findings


def _kind_and_place(model: ModelSpec, stage: int) -> tuple[str, str]:
    if stage > 2 * len(model.layers) + 1:
        return (f"the MTP layer's {MTP_STAGES[stage - 2 * len(model.layers) - 2]}",) * 2
    if stage in (0, 2 * len(model.layers) + 1):
        return ("log-probabilities", "the output head") if stage else ("embedding", "the embedding")
    layer, is_mlp = divmod(stage - 1, 2)
    kind = "attention" if not is_mlp else "experts" if layer in model.moe_layers else "dense MLP"
    return kind, f"layer {layer}'s {kind}"


def describe(model: ModelSpec, findings: list[Finding]) -> str:
    worst: dict[str, Finding] = {}
    for finding in findings:
        kind = _kind_and_place(model, finding.stage)[0]
        worst[kind] = max(worst.get(kind, finding), finding, key=lambda each: each.excess)
    lines = [f"{'worst stage of each kind':28}{'error':>10}{'rounding':>10}{'of the limit':>14}"]
    for finding in worst.values():
        place = _kind_and_place(model, finding.stage)[1]
        lines.append(f"{place:28}{finding.error:10.1e}{finding.rounding:10.1e}{finding.excess:14.0%}")
    lines.append(f"\nRouting ties that rounding explains: {sum(finding.ties for finding in findings[::2])}.")
    if indexer := next(filter(None, map(any_indexer, with_checked_top_k(model).layers)), None):
        top_k, ties = indexer.top_k, sum(finding.ties for finding in findings[1::2])
        lines.append(f"Sparse attention was checked with a top-k of {top_k}. Its ties that rounding explains: {ties}.")
    faults = [finding for finding in findings if finding.is_fault]
    if not faults:
        return "\n".join([*lines, f"PASSED: all {len(findings)} stages agree with the reference, within rounding."])
    first = faults[0]
    choice = "attended to selections" if first.stage % 2 else "went to experts"
    cause = (
        f"{first.misrouted} tokens {choice} that no rounding explains"
        if first.misrouted
        else f"its error is {first.error:.1e}, where rounding explains {first.rounding:.1e}"
    )
    place = _kind_and_place(model, first.stage)[1]
    lines.append(f"FAILED: {place} is the first to diverge, from {PHASES[first.phase]} on: {cause}.")
    if later := [_kind_and_place(model, finding.stage)[1] for finding in faults[1:]]:
        lines.append(f"Also at fault: {', '.join(later[:6])}{f', and {len(later) - 6} more' * (len(later) > 6)}.")
    return "\n".join(lines)
