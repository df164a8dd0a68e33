"""Which of a Hub repository's files are fetched."""

import shutil

import huggingface_hub
from huggingface_hub.utils import filter_repo_objects

from moesaic.config.settings import Settings
from moesaic.frontend.tool_preamble import ENCODERS
from moesaic.launch.prepare import prepare_job
from tests.checkpoints import tiny_checkpoint

ENCODER = ENCODERS["deepseek_v32"]


def test_deepseek_v32_gets_its_encoder_and_nothing_else_from_a_subfolder(tmp_path, monkeypatch):
    repository, snapshot = tmp_path / "repository", tmp_path / "commit"
    repository.mkdir()
    tiny_checkpoint("deepseek_v32", repository)
    for name in (ENCODER, "encoding/other.py", "inference/config.json", "original/model.safetensors"):
        (repository / name).parent.mkdir(exist_ok=True)
        (repository / name).touch()

    def snapshot_download(name, revision, tqdm_class, **patterns):
        names = [str(path.relative_to(repository)) for path in repository.rglob("*.*")]
        for name in filter_repo_objects(names, **patterns):
            (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(repository / name, snapshot / name)
        return snapshot

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    prepare_job(Settings(model="deepseek-ai/DeepSeek-V3.2"))
    assert list(snapshot.glob("*/*")) == [snapshot / ENCODER] and list(snapshot.glob("*.safetensors"))
