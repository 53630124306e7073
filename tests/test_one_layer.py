"""A decoder of one layer never scales its query, yet has the weights to do so."""

import pytest
import torch
from helpers import build, padded_batch, small_config
from torch import distributed
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close


@pytest.fixture(scope="module")
def process_group():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


@pytest.mark.parametrize(
    ("name", "scale_type"),
    [
        ("dab_detr_r50", "cond_elewise"),
        ("dab_detr_r50", "cond_scalar"),
        ("dab_detr_r50", "fix_elewise"),
        ("conditional_detr_r50", "cond_elewise"),
        ("dab_detr_finetune", "cond_elewise"),
    ],
)
def test_it_trains_under_ddp(name, scale_type, process_group):
    cfg, batch = small_config(name), padded_batch()
    cfg.model.decoder.update(num_layers=1, query_scale_type=scale_type)
    model = build(cfg).train()
    wrapped = DistributedDataParallel(model)
    for _ in range(2):  # the second step is the one that misses the first's gradients
        sum(wrapped(**batch, mode="loss").values()).backward()
    # Stored optimisers count these weights, so they stay trainable.
    assert all(weight.requires_grad for weight in model.decoder.query_scale.parameters())

    with torch.no_grad():
        expected = model.eval()(**batch)
        model.decoder.query_scale.train()
        assert_close(model(**batch), expected, rtol=0, atol=0)
