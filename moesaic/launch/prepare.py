"""From settings to a checked `Job`, fetching the model from the Hugging Face Hub if it is not a folder."""

import os
import re
import secrets
from pathlib import Path

from moesaic.config.compressed import check_compressed
from moesaic.config.determinism import check_determinism
from moesaic.config.errors import ConfigError
from moesaic.config.files import sample_digest, shard_paths
from moesaic.config.job import Job
from moesaic.config.layout import Layout
from moesaic.config.settings import Settings
from moesaic.config.speculation import speculating
from moesaic.config.vocabulary import find_vocabulary
from moesaic.eplb.expert_layout import ExpertLayout
from moesaic.frontend.tool_preamble import ENCODERS
from moesaic.models.families import read_model_spec

SMALL_FILES = (
    "*config.json",
    "*.index.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "tiktoken.model",
    "chat_template.json",
    "*.jinja",
)


def prepare_job(settings: Settings, world_size: int | None = None, *, weights: bool = True) -> Job:
    """`world_size` is the launcher's. Everything that config.json can rule out is checked before the weights come."""
    if world_size and settings.tp_size not in (None, world_size):
        raise ConfigError(
            f"--tp-size is {settings.tp_size}, but the launcher started {world_size} ranks. "
            "Leave the flag out, or make them agree."
        )
    folder = _local_folder(settings) or _download(settings, settings.revision, SMALL_FILES, progress=False)
    model = speculating(read_model_spec(folder, settings.hf_overrides), settings)
    if settings.quantization not in (None, *(names := model.quantization.names)):
        raise ConfigError(
            f"--quantization {settings.quantization} is not this checkpoint's format, which is "
            f"{names[0] if names else 'unquantised'}. Weights are never converted as they load: leave the flag out."
        )
    encoder = ENCODERS.get(model.model_type)
    if encoder and _local_folder(settings) is None and not (folder / encoder).exists():
        _download(settings, folder.name, (encoder,), progress=False)
    layout = Layout(settings.tp_size or world_size or 1, settings.attn_dp_size, settings.ep_size)
    layout.check(model)
    check_determinism(settings)
    check_compressed(model, settings)
    if (settings.context_length or 0) > model.max_context:
        raise ConfigError(
            f"--context-length {settings.context_length} is more than the model's {model.max_context}. Lower it."
        )
    job = Job(settings=settings, model=model, layout=layout, model_dir=str(folder), update_dir=_update_dir(settings))
    ExpertLayout.of(job)
    if weights:
        check_files(job)
        if needs_download(job):
            download_weights(job)
    return job


def check_files(job: Job) -> None:
    """Raise ConfigError if serving will lack a file that no download brings."""
    if not job.settings.skip_tokenizer_init:
        find_vocabulary(job.model_dir)
    if not needs_download(job):
        _shards(job)


def needs_download(job: Job) -> bool:
    return job.settings.load_format != "dummy" and _local_folder(job.settings) is None


def download_weights(job: Job, progress: bool = True) -> None:
    # A snapshot's folder is named for its commit, so the weights match the config even if the branch has moved.
    _download(job.settings, Path(job.model_dir).name, ("*.safetensors",), progress)
    _shards(job)


def checkpoint_digest(job: Job) -> str:
    return sample_digest(_shards(job))


def _update_dir(settings: Settings) -> str | None:
    """Rank 0's choice holds for all nodes."""
    if (given := settings.enable_weight_updates_from) is None:
        return None
    if not (root := Path(os.path.expanduser(given))).is_dir():
        raise ConfigError(f"--enable-weight-updates-from {given} is not a folder.")
    return str(root.resolve() / f".moesaic-{secrets.token_hex(6)}")


def _shards(job: Job) -> list[Path]:
    """Raises ConfigError if one is missing."""
    return [] if job.settings.load_format == "dummy" else shard_paths(Path(job.model_dir))


def _local_folder(settings: Settings) -> Path | None:
    path = Path(os.path.expanduser(settings.model))
    if os.path.isdir(path):
        return path.resolve()
    if os.path.exists(path) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", settings.model):
        raise ConfigError(
            f"{settings.model} is not a folder. Give the folder that holds config.json, "
            "or a Hugging Face name such as deepseek-ai/DeepSeek-V3."
        )
    return None


def _download(settings: Settings, revision: str | None, patterns: tuple[str, ...], progress: bool) -> Path:
    import huggingface_hub  # slow to import, and a folder does not need it
    from huggingface_hub import errors
    from tqdm import tqdm

    class Quiet(tqdm):
        def __init__(self, *args: object, name: str = "", **kwargs: object) -> None:
            super().__init__(*args, **kwargs | {"disable": True})

    try:
        folder = huggingface_hub.snapshot_download(
            settings.model,
            revision=revision,
            allow_patterns=list(patterns),
            # A star matches slashes too, and subfolders hold other copies of the model.
            ignore_patterns=["*/*"] if any("*" in pattern for pattern in patterns) else None,
            tqdm_class=None if progress else Quiet,
        )
    except errors.GatedRepoError:
        reason = "it is gated. Accept its terms on the Hub, and set HF_TOKEN"
    except errors.RepositoryNotFoundError:
        reason = "the Hub has no such model. Check the name, and set HF_TOKEN if it is private"
    except errors.RevisionNotFoundError:
        reason = f"it has no revision {revision}"
    except Exception as error:  # the network and the disk fail in many ways, and all are the user's to mend
        reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    else:
        return Path(str(folder))
    raise ConfigError(f"{settings.model} is not a folder, and cannot be fetched from the Hugging Face Hub: {reason}.")
