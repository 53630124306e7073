"""Reading, converting and refusing checkpoints."""

import functools
import http.server
import threading
from pathlib import Path

import pytest
import torch
from helpers import build, padded_batch, randomised, shrunk, small_model, stock_config
from hypothesis import given
from hypothesis import strategies as st
from mmdet.apis import DetInferencer, init_detector
from mmengine import Config
from mmengine.logging import HistoryBuffer
from torch.testing import assert_close

from dab_mm import InputError, load_model
from dab_mm.checkpoints.mmdetection import parse_config
from dab_mm.checkpoints.reading import read_checkpoint
from dab_mm.cli import main
from dab_mm.config_files import read_config

CLASSES = ("a", "b", "c")


def save_stock(path, family="DABDETR", edit=lambda cfg: cfg.pretty_text, **save_options):
    """A checkpoint as MMDetection's runner saves it. Returns the model."""
    cfg = shrunk(stock_config(family))
    model = randomised(build(cfg)).eval()
    contents = dict(
        meta=dict(cfg=edit(cfg), dataset_meta=dict(classes=CLASSES)),
        state_dict=model.state_dict(),
        message_hub=dict(log_scalars={"loss": HistoryBuffer([1.0], [1])}),
    )
    torch.save(contents, path, **save_options)
    return model


@torch.no_grad()
def assert_same_outputs(model, expected):
    batch = padded_batch()
    assert_close(model.cpu()(**batch), expected(**batch), rtol=0, atol=1e-4)


@pytest.mark.parametrize("family", ["DABDETR", "DETR"])
@pytest.mark.parametrize("zipped", [True, False])
def test_mmdetection_file_loads_as_our_model(family, zipped, tmp_path):
    stock = save_stock(tmp_path / "stock.pth", family, _use_new_zipfile_serialization=zipped)
    model = load_model(tmp_path / "stock.pth")
    assert type(model).__module__.startswith("dab_mm")
    assert model.dataset_meta["classes"] == CLASSES
    assert not model.training
    assert_same_outputs(model, stock)


def test_converted_file_opens_in_stock_loaders(tmp_path):
    stock = save_stock(tmp_path / "stock.pth")
    out = tmp_path / "new folder/ours.pth"
    main(["convert", str(tmp_path / "stock.pth"), str(out)])
    assert list(out.parent.glob("[!.]*")) == [out]
    assert_same_outputs(load_model(out), stock)

    meta = torch.load(out, weights_only=True)["meta"]
    assert meta["dab_mm"]["format_version"] == 1
    model = init_detector(Config.fromstring(meta["cfg"], ".py"), str(out), device="cpu")
    assert model.dataset_meta["classes"] == CLASSES
    assert_same_outputs(model, stock)


def test_newer_format_is_refused(tmp_path):
    meta = dict(dab_mm=dict(format_version=2))
    torch.save(dict(meta=meta, state_dict=dict(x=torch.ones(1))), tmp_path / "new.pth")
    with pytest.raises(InputError, match="format version is 2"):
        load_model(tmp_path / "new.pth")


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_code_is_not_run(zipped, tmp_path):
    contents = dict(state_dict=dict(x=torch.ones(2)), extra=Touch(tmp_path / "ran"))
    torch.save(contents, tmp_path / "file.pth", _use_new_zipfile_serialization=zipped)
    assert read_checkpoint(tmp_path / "file.pth").weights["x"].tolist() == [1, 1]
    assert not (tmp_path / "ran").exists()


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch writes no TorchScript")
def test_torchscript_is_refused(tmp_path):
    torch.jit.trace(torch.nn.Linear(1, 1), torch.ones(1)).save(str(tmp_path / "script.pt"))
    with pytest.raises(InputError, match="TorchScript"):
        load_model(tmp_path / "script.pt")


def test_config_text_and_imports_are_not_run(tmp_path, monkeypatch):
    touch = f"open({str(tmp_path / 'ran')!r}, 'w')"
    (tmp_path / "planted.py").write_text(touch)
    monkeypatch.syspath_prepend(tmp_path)

    def edit(cfg):
        cfg.custom_imports = dict(imports=["planted"])
        cfg.model.neck._scope_ = "planted"
        return f"{touch}\nunused = {touch}\n{cfg.pretty_text}"

    stock = save_stock(tmp_path / "file.pth", edit=edit)
    assert_same_outputs(load_model(tmp_path / "file.pth"), stock)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kind", ["dotted", "evaluating"])
def test_types_that_would_run_code_need_a_config(kind, tmp_path):
    marker = str(tmp_path / "ran")
    assigner = {
        "dotted": dict(type="io.FileIO", file=marker, mode="w"),
        "evaluating": dict(type="CameraMotionCompensation", warp_mode=f"open({marker!r}, 'w')"),
    }[kind]

    def edit(cfg):
        cfg.model.train_cfg.assigner = assigner
        return cfg.pretty_text

    stock = save_stock(tmp_path / "file.pth", edit=edit)
    with pytest.raises(InputError, match=f"{assigner['type']}.*Give a config"):
        load_model(tmp_path / "file.pth")
    assert not Path(marker).exists()
    assert_same_outputs(
        load_model(tmp_path / "file.pth", shrunk(read_config("dab_detr_r50"))), stock
    )


PLAIN_DATA = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | st.text("ab '\"\\"),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["a", "b_c", "d.e"]), inner, max_size=3)
    ),
    max_leaves=6,
)


@given(PLAIN_DATA)
def test_parsing_a_config_gives_what_running_it_does(value):
    text = Config(dict(model=dict(value=value))).pretty_text
    expected = {}
    exec(text, {}, expected)
    assert parse_config(text) == expected


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"bbox_head.num_classes": 5}, r"another shape: bbox_head.fc_cls.weight \(\[3, 32\] in"),
        ({"num_patterns": 2}, "the file lacks: patterns.weight"),
        ({"decoder.num_layers": 2}, "the model lacks: decoder.layers.2"),
        ({"positional_encoding.temperature": (20, 30)}, "temperature is 20 in the file"),
        ({"decoder.layer_cfg.cross_attn_cfg.num_heads": 2}, "num_heads is 4 in the file"),
    ],
    ids=str,
)
def test_misfit_is_named(settings, cause, tmp_path):
    save_stock(tmp_path / "file.pth")
    with pytest.raises(InputError, match=rf"(?s)file\.pth doesn't fit.*{cause}"):
        load_model(tmp_path / "file.pth", shrunk(read_config("dab_detr_r50"), **settings))


def test_prefixed_names(tmp_path):
    model, cfg = small_model().eval(), shrunk(read_config("dab_detr_r50"))
    torch.save(model.state_dict(prefix="module."), tmp_path / "wrapped.pth")
    assert_same_outputs(load_model(tmp_path / "wrapped.pth", cfg), model)
    torch.save(model.state_dict(prefix="student."), tmp_path / "other.pth")
    with pytest.raises(InputError, match=r"the model lacks: student\."):
        load_model(tmp_path / "other.pth", cfg)


@pytest.mark.parametrize("load", [init_detector, DetInferencer])
def test_stock_inference_functions_refuse_a_misfit(load, tmp_path):
    torch.save(small_model(num_queries=5).state_dict(), tmp_path / "file.pth")
    with pytest.raises(InputError, match=r"another shape: query_embedding\.weight"):
        load(shrunk(read_config("dab_detr_r50")), str(tmp_path / "file.pth"), device="cpu")


def test_stock_models_still_load_in_part(tmp_path):
    weights, meta = {"query_embedding.weight": torch.ones(12, 4)}, dict(CLASSES=CLASSES)
    torch.save(dict(state_dict=weights, meta=meta), tmp_path / "file.pth")
    model = init_detector(shrunk(stock_config("DABDETR")), str(tmp_path / "file.pth"), device="cpu")
    assert (model.query_embedding.weight == 1).all()


def test_a_model_predicts_after_one_part_is_loaded():
    source, model, batch = small_model(), small_model().eval(), padded_batch()
    model.load_state_dict(source.backbone.state_dict(prefix="backbone."), strict=False)
    assert_close(model.backbone.state_dict(), source.backbone.state_dict())
    assert len(model(**batch, mode="predict")[0].pred_instances) == 12


@pytest.mark.parametrize(
    ("contents", "cause"),
    [(None, "no such file"), (b"", "not a readable"), (b"<html>", "not a readable")],
)
def test_unreadable_file_is_named(contents, cause, tmp_path):
    if contents is not None:
        (tmp_path / "file.pth").write_bytes(contents)
    with pytest.raises(InputError, match=rf"file\.pth: {cause}"):
        load_model(tmp_path / "file.pth")


def test_address_is_downloaded(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    stock = save_stock(tmp_path / "file.pth")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        model = load_model(f"http://127.0.0.1:{server.server_port}/file.pth")
    assert_same_outputs(model, stock)


def test_backbone_starts_from_a_detector_or_a_classifier(tmp_path):
    source = small_model()
    torch.save(source.state_dict(), tmp_path / "detector.pth")
    torch.save({**source.backbone.state_dict(), "fc.bias": torch.ones(9)}, tmp_path / "net.pth")
    for name in ("detector.pth", "net.pth"):
        pretrained = dict(_delete_=True, type="Pretrained", checkpoint=str(tmp_path / name))
        start = {"backbone.init_cfg": pretrained}
        model = small_model(**start)
        model.init_weights()
        assert_close(model.backbone.state_dict(), source.backbone.state_dict())
    with pytest.raises(InputError, match=r"the file lacks: layer3\.6"):
        small_model("dab_detr_r101", **start).init_weights()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_weights_that_are_not_finite_are_refused(bad, tmp_path):
    large = torch.full((9,), 60_000, dtype=torch.float16)  # only their sum is infinite
    weights = {"large": large, "steps": torch.tensor(3), "neck.bias": torch.tensor([0, bad])}
    torch.save(weights, tmp_path / "bad.pth")
    with pytest.raises(InputError, match=r"bad\.pth: has NaN or infinite weights, in neck\.bias$"):
        load_model(tmp_path / "bad.pth")
