"""Files for a model that has only a config.json: the weights that `--load-format dummy` makes, and a tokenizer."""

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from moesaic.config.settings import Settings
from moesaic.kernels.reference import Kernels
from moesaic.launch.prepare import prepare_job
from moesaic.weights.dummy import RandomWeights
from moesaic.worker.startup.loading import memory_needs
from tests.checkpoints import read_config

SHARD_BYTES = 4 << 30


def write_tokenizer(folder):
    words = {f"Ġw{number}": number for number in range(read_config(folder)["vocab_size"])}
    tokenizer = Tokenizer(models.BPE(words, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))


def write_weights(folder, device="cuda"):
    job = prepare_job(Settings(model=str(folder), load_format="dummy", skip_tokenizer_init=True))
    wanted = {}

    class Noting(RandomWeights):
        def expect(self, name, shape):
            wanted[name] = shape

    source = Noting(job.model, torch.device(device))
    memory_needs(job, 0, Kernels(torch.bfloat16, torch.device("meta")), source)
    wanted |= {each.name: each.shape for module in source.modules.values() for each in module.tensors.values()}
    shard, size = {}, 0
    for number, (name, shape) in enumerate(wanted.items(), 1):
        values = source.read(name, shape, (slice(None),))
        values = values.bfloat16() if values.dtype == torch.float32 and "scale" not in name else values
        shard[name], size = values.cpu().contiguous(), size + values.nbytes
        if size > SHARD_BYTES or number == len(wanted):
            save_file(shard, folder / f"model-{number:06}.safetensors")
            shard, size = {}, 0


def weight_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))
