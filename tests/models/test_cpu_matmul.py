import pytest
import torch

from moesaic.kernels.reference.gemm import FEW_ROWS, matmul


@pytest.mark.parametrize("threads", [1, 2, 3, 8])
def test_a_product_is_the_same_on_any_number_of_threads(monkeypatch, threads):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    generator = torch.Generator().manual_seed(0)
    for rows in (0, 1, 5, FEW_ROWS + 1):
        for outputs, inputs in ((0, 4), (2, 4), (24, 0), (24, 7), (263, 7)):
            x, weight = (torch.randint(-9, 9, (n, inputs), generator=generator) for n in (rows, outputs))
            result = matmul(x.float(), weight.float())
            assert result.is_contiguous() and torch.equal(result, (x @ weight.T).float())
