"""The whole engine with 4-bit weights on a GPU, held against `moesaic verify`'s own decoder."""

import pytest

from tests.gpu.models import as_flags, small_settings, small_v3
from tests.models.test_verify import run_command

pytestmark = pytest.mark.gpu

INT4 = dict(targets=[r"re:.*\.experts\."], weights=dict(type="int", num_bits=4, strategy="group", group_size=32))
CASES = {
    "INT4 experts": (
        dict(quant_method="compressed-tensors", format="pack-quantized", config_groups=dict(all=INT4)),
        {},
    ),
    "W4AFP8": (dict(quant_method="w4afp8"), {}),
    "NVFP4 throughout, rebalanced over two ranks": (
        dict(quant_method="modelopt", quant_algo="NVFP4"),
        dict(tp=2, dp=2, ep=2, ep_num_redundant_experts=2),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_verify_passes(tmp_path, case):
    description, settings = CASES[case]
    sizes = dict(num_hidden_layers=2, num_attention_heads=8, moe_intermediate_size=256, intermediate_size=2304)
    folder = small_v3(tmp_path, quantization_config=description, **sizes)
    done = run_command(folder, "--load-format=dummy", *as_flags(small_settings(**settings)), device="cuda")
    assert done.returncode == 0 and "PASSED" in done.stdout, done.stdout + done.stderr
