"""Replacing a worker's weights in place, from a folder or from a trainer's broadcasts.

Broadcast tensors are set aside in files until the update is whole. So one that is cut short has changed nothing, and a
restart finds the weights that the last workers held.
"""

import contextlib
import functools
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors.torch import save_file
from torch import Tensor

from moesaic.config.errors import ConfigError
from moesaic.config.files import shard_paths
from moesaic.models.build import load_weights
from moesaic.models.families import read_model_spec
from moesaic.parallel.trainer import TrainerGroup
from moesaic.protocol import weights as messages
from moesaic.protocol.weights import FileStamp, Loaded, WeightFiles
from moesaic.weights.checkpoint import Checkpoint
from moesaic.weights.manifest import Index, Manifest
from moesaic.weights.shard_file import DTYPES
from moesaic.worker.agreement import Agreement
from moesaic.worker.commands import CommandError, Handlers
from moesaic.worker.runner import ModelRunner
from moesaic.worker.weight_origin import WeightOrigin, version_of

logger = logging.getLogger("moesaic")

# Of a `ModelSpec`: what decides the mathematics. A trainer that saves a model may change the rest.
ARCHITECTURE = ("layers", "norm_eps", "tied_embeddings", "embedding_scale", "residual_scale", "logit_scale", "streams")


class WeightUpdater:
    def __init__(self, runner: ModelRunner, origin: WeightOrigin) -> None:
        self._runner, self._job, self._origin = runner, runner.job, origin
        self._world, self._device = runner.decoder.groups.world, runner.decoder.kernels.device
        self._ranks = Agreement(self._world, self._device)
        self._trainers: dict[str, TrainerGroup] = {}
        self._received: set[str] = set()
        self._set_aside: list[str] = []

    @property
    def handlers(self) -> Handlers:
        return {
            messages.Settle: lambda _: {},
            messages.JoinTrainer: self._join,
            messages.LeaveTrainer: self._leave,
            messages.ReceiveWeights: self._receive,
            messages.LoadWeights: self._load,
            messages.DiscardWeights: self._discard,
        }

    @functools.cached_property
    def _manifest(self) -> Manifest:
        return Manifest(self._runner.decoder.weights, self._job.model)

    @property
    def _spool(self) -> Path:
        assert self._job.update_dir is not None
        return Path(self._job.update_dir)

    def _join(self, call: messages.JoinTrainer) -> dict[str, Any]:
        name, ranks = call.group_name, self._world.size
        if call.rank_offset + ranks > call.world_size:
            raise CommandError(f"world_size must be at least rank_offset plus this job's {ranks} rank(s).")
        if call.backend == "nccl" and self._device.type != "cuda":
            raise CommandError('This job runs on CPUs, so the backend must be "gloo".')
        self._close_group(name)  # a trainer that has restarted never destroyed it
        device = self._device if call.backend == "nccl" else torch.device("cpu")
        address, rank = (call.master_address, call.master_port), call.rank_offset + self._world.rank
        with self._group_survives(name, f"Could not join the trainer at {address[0]}:{address[1]}"):
            seconds = self._job.settings.dist_timeout
            self._trainers[name] = TrainerGroup(address, name, rank, call.world_size, device, seconds)
        return {}

    def _leave(self, call: messages.LeaveTrainer) -> dict[str, Any]:
        self._group(call.group_name)
        self._close_group(call.group_name)
        return {}

    def _group(self, name: str) -> TrainerGroup:
        if name not in self._trainers:
            raise CommandError(
                f"There is no group {name!r}. Make it with init_weights_update_group, as also after a recovery."
            )
        return self._trainers[name]

    def _close_group(self, name: str) -> None:
        if name in self._trainers:
            self._trainers.pop(name).close()

    def _receive(self, command: messages.ReceiveWeights) -> dict[str, Any]:
        bucket, world = command.bucket, self._world
        self._group(bucket.group_name)
        dtypes = [_dtype(name) for name in bucket.dtypes]
        parts: list[dict[str, Index]] = []
        refusal = None
        try:
            parts = [self._manifest.parts(*each) for each in zip(bucket.names, dtypes, bucket.shapes, strict=True)]
        except ConfigError as error:
            refusal = str(error)
        names = [name for each in parts for name in each]
        own, kept = set(names[world.rank :: world.size]), dict[str, Tensor]()
        # Even a refused bucket is received, or the trainer would wait in its broadcast and never read the reason.
        with self._group_survives(bucket.group_name, "The broadcast failed"):
            for index, (dtype, shape) in enumerate(zip(dtypes, bucket.shapes, strict=True)):
                tensor = self._trainers[bucket.group_name].receive(shape, dtype)
                wanted = {} if refusal else parts[index]
                kept |= {name: tensor[at].to("cpu", copy=True) for name, at in wanted.items() if name in own}
        if refusal:
            raise CommandError(refusal)
        paths = [str(self._spool / f"{command.number}-{rank}.safetensors") for rank in range(world.size)][: len(names)]
        with self._ranks.together():
            if kept:
                self._spool.mkdir(exist_ok=True)
                save_file(kept, paths[world.rank])
        self._received.update(names)
        self._set_aside += paths
        optional = self._manifest.optional if self._origin.has_files else set()
        amendment = command.amends and self._received <= optional
        missing = set() if amendment else self._manifest.tensors.keys() - self._received - optional
        return {"missing": len(missing), "example": min(missing, default=""), "amendment": amendment}

    def _load(self, command: messages.LoadWeights) -> dict[str, Any]:
        decoder = self._runner.decoder
        files = self._with_set_aside() if command.folder is None else self._pinned(command.folder, command.number)
        with self._ranks.together():
            source = self._origin.open(self._device, files)
            decoder.weights.check(source)
            stamp = self._origin.stamp_of(source)
        stamps = [msgspec.json.decode(text, type=FileStamp) for text in self._ranks.share(msgspec.json.encode(stamp))]
        if command.folder is not None and len({each.samples for each in stamps}) > 1:
            raise CommandError(f"The files in {command.folder} differ from node to node.")
        # From here on an error ends the workers, and the next load what these held before. No step sees a mixture.
        self._origin.adopt(files, stamp, source)
        self._wait_for_device()
        load_weights(decoder, source, self._runner.experts.placement, None, version_of(files, stamp))
        self._wait_for_device()
        self._ranks.share(b"")  # rank 0 answers for all
        return msgspec.structs.asdict(Loaded(files, stamps))

    def _with_set_aside(self) -> WeightFiles:
        """Earlier files stay only for the tensors that this update has not brought."""
        if not (carried := self._manifest.tensors.keys() - self._received):
            return WeightFiles(self._set_aside, over_checkpoint=False)
        with self._ranks.together():
            source = self._origin.open(self._device)
            self._origin.confirm(source)
            assert isinstance(source, Checkpoint)
        needed, earlier = {str(source.file_of(name)) for name in carried}, self._origin.files.paths
        paths = [path for path in earlier if path in needed] + self._set_aside
        return WeightFiles(paths, over_checkpoint=bool(needed.difference(earlier)))

    def _pinned(self, given: str, number: int) -> WeightFiles:
        """Hard links keep the files for a restart, since trainers delete an update's folder once it has been read."""
        with self._ranks.together():
            shards = self._checked_shards(given)
        links = [self._spool / f"{number}-{index}.safetensors" for index in range(len(shards))]
        with contextlib.suppress(OSError):
            self._spool.mkdir(exist_ok=True)
            for shard, link in zip(shards, links, strict=True):
                with contextlib.suppress(FileExistsError):  # another rank was first
                    link.hardlink_to(shard)
        if not all(self._ranks.share(b"linked" if all(map(os.path.exists, links)) else b"")):
            if self._world.rank == 0:
                logger.warning("Cannot make hard links in %s, so a restart will need %s.", self._spool, given)
            links = shards
        return WeightFiles(list(map(str, links)), over_checkpoint=False)

    def _checked_shards(self, given: str) -> list[Path]:
        job, root = self._job, self._spool.parent

        def confined(path: str | Path) -> Path:
            if not (real := Path(os.path.realpath(path))).is_relative_to(root):
                raise ConfigError(f"{path} does not lie under {root} (--enable-weight-updates-from).")
            return real

        if not (folder := confined(given)).is_dir():
            raise ConfigError(f"{given} is not a folder.")
        shards = list(map(confined, shard_paths(folder)))
        if (folder / "config.json").exists():
            theirs = read_model_spec(folder, job.settings.hf_overrides)
            if any(getattr(theirs, field) != getattr(job.model, field) for field in ARCHITECTURE):
                raise ConfigError(f"The config.json in {given} describes another model than the one that is served.")
        checkpoint = Checkpoint(folder, job.model.quantization, shards, renames=job.model.names.renames)
        self._runner.decoder.weights.check(checkpoint)
        checkpoint.check_all_explained(job.model)
        return shards

    def _discard(self, _: messages.DiscardWeights) -> dict[str, Any]:
        self._received, self._set_aside = set(), []
        if self._world.rank == 0:
            with contextlib.suppress(OSError):
                for path in set(map(str, self._spool.iterdir())).difference(self._origin.files.paths):
                    os.unlink(path)
        self._ranks.share(b"")  # or another rank might write the next bucket meanwhile
        return {}

    def _wait_for_device(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize()

    @contextlib.contextmanager
    def _group_survives(self, name: str, failure: str) -> Iterator[None]:
        """If the body fails on any rank, all leave the group, since its members no longer agree on what comes next."""
        try:
            with self._ranks.together():
                try:
                    yield
                except RuntimeError as error:
                    reason = str(error).strip().partition("\n")[0].rstrip(".")
                else:
                    return
                self._close_group(name)  # at once: other ranks may be waiting for this one to pass a tensor on
                raise ConfigError(f"{failure}: {reason[:500]}. The group {name!r} must be made again.")
        except CommandError:
            self._close_group(name)
            raise


def _dtype(name: str) -> torch.dtype:
    known = {str(dtype).removeprefix("torch."): dtype for dtype in DTYPES.values()}
    if (dtype := known.get(name.removeprefix("torch."))) is None:
        raise CommandError(f"The dtype {name!r} is not one of {', '.join(known)}.")
    return dtype
