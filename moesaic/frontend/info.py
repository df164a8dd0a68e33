"""What a running job says about itself."""

from typing import Any

import msgspec

from moesaic.config.job import Job
from moesaic.protocol.requests import Status


def describe_job(job: Job, status: Status) -> dict[str, Any]:
    """The settings without secrets, then what the engine made of them."""
    settings = {name: value for name, value in msgspec.to_builtins(job.settings).items() if not name.endswith("_key")}
    capacity = status.capacity
    return {
        **settings,
        **msgspec.to_builtins(job.layout),
        "dp_size": job.layout.attn_dp_size,  # these two under the names that SGLang's gateway reads
        "model_path": job.settings.model,
        "num_gpus": job.layout.world_size,  # for slime, which checks a server that it attaches to
        "served_model_name": served_name(job),
        "model_type": job.model.model_type,
        "vocab_size": job.model.vocab_size,
        "context_length": capacity.context_length if capacity else job.context_length,
        **msgspec.to_builtins(msgspec.structs.asdict(status)),
    }


def served_name(job: Job) -> str:
    return job.settings.served_model_name or job.settings.model
