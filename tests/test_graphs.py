"""Each network is one graph, which never waits for the host."""

from contextlib import nullcontext

import pytest
import torch
from helpers import build, padded_batch, randomised, small_config
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

from dab_mm.apis.export import graph_of

each_network = pytest.mark.parametrize(
    "name",
    [
        "detr_r50",
        "conditional_detr_r50",
        "dab_detr_r50_3patterns",
        "dab_deformable_detr_r50",
        "dab_detr_finetune",
        "transcenter_demo",
        pytest.param("transcenter_v2_mot17", marks=pytest.mark.slow),
    ],
)


def network(name):
    cfg = small_config(name)
    if cfg.model.backbone.get("depth") == 50:
        cfg.model.backbone.stage_blocks = (1, 1, 1, 1)
    return graph_of(randomised(build(cfg))).eval()


@each_network
@pytest.mark.skipif(torch.__version__ < (2, 5), reason="for the current stack")
@torch.no_grad()
def test_compiles_as_a_full_graph(name):
    torch.compiler.reset()
    inputs = (graph := network(name)).example(2, 64, 96)
    compiled = torch.compile(graph, fullgraph=True, backend="eager")
    assert_close(compiled(**inputs), graph(**inputs), atol=1e-4, rtol=1e-4)


class Transfers(TorchFunctionMode):
    """Notes the calls that would wait for a GPU: reading from it, and blocking copies to it."""

    READS = ("item", "tolist", "cpu", "nonzero", "__bool__", "__int__", "__float__", "__index__")

    def __init__(self):
        super().__init__()
        self.reads, self.uploads = [], []

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        name, keywords = function.__name__, keywords or {}
        if name in self.READS:
            self.reads.append(name)
        if name == "new_tensor" or (name in ("tensor", "as_tensor") and "device" in keywords):
            self.uploads.append(name)
        return function(*arguments, **keywords)


@each_network
def test_the_forward_pass_needs_no_values_on_the_host(name, monkeypatch):
    """The meta device has none to give."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # it refuses that device
    graph = network(name).to("meta")
    inputs = {key: x.to("meta") for key, x in graph.example(2, 64, 96).items()}
    with Transfers() as transfers:
        assert all(output.is_meta for output in graph(**inputs).values())
    assert transfers.uploads == transfers.reads == []


@pytest.mark.parametrize("name", ["detr_r50", "dn_dab_detr_r50", "dab_deformable_detr_r50"])
def test_the_matching_reads_from_the_device_once(name):
    model, batch = build(small_config(name)).train(), padded_batch()
    with Transfers() as transfers:
        model(**batch, mode="loss")
    assert transfers.reads == ["cpu"]
