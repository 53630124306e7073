"""A user's layers, attentions and losses, and ``--import``."""

import json
import re
import shlex
from contextlib import redirect_stdout
from importlib.util import find_spec
from io import StringIO

import pytest
import torch
from helpers import ROOT, build, fine_tuning, losses_and_gradients, padded_batch, small_config
from own_parts import forget_parts, forgetting_parts  # noqa: F401
from torch.testing import assert_close

from dab_mm import Detector, InputError, load_model
from dab_mm.checkpoints import native
from dab_mm.cli import main
from dab_mm.detection import decoder_layers
from dab_mm.layers.deformable_encoder import DeformableLayer
from dab_mm.layers.encoder import EncoderLayer
from dab_mm.own_parts import import_parts

pytestmark = pytest.mark.usefixtures("forgetting_parts")

PARTS = re.search(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)[1]
TYPES = {
    "model.decoder.layer_cfg.type": "MacaronLayer",
    "model.decoder.layer_cfg.self_attn_cfg.type": "NormedAttention",
    "model.bbox_head.loss_bbox.type": "LogCoshLoss",
}
NAMES_THEM = "(?=.*'MacaronLayer')(?=.*'NormedAttention')(?=.*'LogCoshLoss').*--import MODULE"


@pytest.mark.parametrize(
    ("name", "part", "base"),
    [
        ("detr_r50", "encoder", EncoderLayer),
        ("dab_detr_r50", "encoder", EncoderLayer),
        ("dab_deformable_detr_r50", "encoder", DeformableLayer),
        ("detr_r50", "decoder", decoder_layers.DETRDecoderLayer),
        ("conditional_detr_r50", "decoder", decoder_layers.ConditionalDecoderLayer),
        ("dab_detr_r50", "decoder", decoder_layers.ConditionalDecoderLayer),
        ("dab_deformable_detr_r50", "decoder", decoder_layers.DeformableDecoderLayer),
    ],
)
def test_a_layer_is_swapped_by_its_type(name, part, base):
    class Scaled(base):
        def __init__(self, factor, **settings):
            super().__init__(**settings)
            self.factor = factor

        def forward(self, *inputs):
            return self.factor * super().forward(*inputs)

    cfg, batch = small_config(name), padded_batch()
    cfg.model[part].layer_cfg.type = base.__name__
    plain = build(cfg).eval()
    cfg.model[part].layer_cfg.update(type=Scaled, factor=3)
    swapped = build(cfg).eval()
    swapped.load_state_dict(plain.state_dict())
    for layer in getattr(plain, part).layers:
        layer.register_forward_hook(lambda module, inputs, output: 3 * output)
    with torch.no_grad():
        assert_close(swapped(**batch), plain(**batch), rtol=1e-4, atol=1e-4)


def test_a_layer_of_another_kind_says_what_fits():
    cfg = small_config("dab_detr_r50")
    cfg.model.decoder.layer_cfg.type = "dab_mm.DETRDecoderLayer"
    with pytest.raises(InputError, match="must be a ConditionalDecoderLayer, or a subclass"):
        build(cfg)


@pytest.fixture(scope="module")
def trained(shapes, tmp_path_factory):
    """A folder with the manual's parts, a run that used them, and what that run printed."""
    folder = tmp_path_factory.mktemp("own parts")
    (folder / "my_parts.py").write_text(PARTS)
    settings = [f"{key}={value}" for key, value in TYPES.items()]
    flags = ["--import", folder / "my_parts.py", *settings]
    with redirect_stdout(StringIO()) as printed:
        main(fine_tuning("dab_detr_finetune", shapes, folder / "run", *flags))
    (folder / "printed").write_text(printed.getvalue())
    forget_parts(folder)
    return folder


def test_the_manuals_parts_all_get_gradients(trained):
    import_parts([str(trained / "my_parts.py")])
    model = load_model(trained / "run/best.pth")
    _, gradients = losses_and_gradients(model, padded_batch())
    assert type(model.bbox_head.criterion.loss_bbox).__name__ == "LogCoshLoss"
    for name in ("first_ffn.layers.1.weight", "self_attn.q.weight"):
        assert gradients[f"decoder.layers.0.{name}"].any()


def test_the_command_that_training_suggests_runs(trained, shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    image = shapes / "images/val_0.png"
    command = re.search(r"dab-mm (detect .*)", (trained / "printed").read_text())[1]
    main(shlex.split(command.replace("IMAGES", str(image))))
    written = json.loads((tmp_path / "results/detections.json").read_text())["annotations"]
    expected = Detector(trained / "run/best.pth")(image).scores
    assert [box["score"] for box in written] == pytest.approx(expected, abs=1e-4) != []


@pytest.mark.parametrize(
    "command",
    [
        "detect run/best.pth {data}/images/val_0.png --out {out}",
        "track run/best.pth {clips}/val/c --no-video --out {out}",
        "convert run/best.pth {out}",
        "train run/best.pth --data {data} --work-dir {out} --cfg-options train_cfg.max_iters=1",
        "test run/dab_detr_finetune.py run/best.pth --work-dir {out}",
        pytest.param("export run/best.pth {out}.onnx", marks=pytest.mark.slow),
    ],
    ids=lambda command: command.split()[0],
)
def test_each_command_asks_for_the_module_and_takes_it(
    command, trained, shapes, moving_shapes, tmp_path, monkeypatch
):
    if command.startswith("export") and not find_spec("onnxscript"):
        pytest.skip("needs the export extra")
    monkeypatch.chdir(trained)
    words = command.format(data=shapes, clips=moving_shapes, out=tmp_path / "out").split()
    # A test builds from the config that it is given, and stops at the first unknown part.
    message = "MacaronLayer is not.*--import MODULE" if words[0] == "test" else NAMES_THEM
    with pytest.raises(SystemExit, match=message):
        main(words)
    main([*words, "--import", "my_parts", "--import", "my_parts.py"])
    assert list(tmp_path.glob("out*"))


def with_types(path, **types):
    """A checkpoint that names these types, and has the tensors of our own parts."""
    cfg = small_config("dab_detr_r50")
    weights = build(cfg).state_dict()
    cfg.merge_from_dict({f"model.{key}.type": name for key, name in types.items()})
    native.write(path, weights, cfg.to_dict(), ("a", "b", "c"))
    return path


def test_a_loss_alone_is_named_but_a_config_can_do_without_it(tmp_path):
    checkpoint = with_types(tmp_path / "model.pth", **{"bbox_head.loss_bbox": "MyLoss"})
    with pytest.raises(InputError, match=r"model\.pth: .*'MyLoss'.*--import MODULE"):
        load_model(checkpoint)
    load_model(checkpoint, small_config("dab_detr_r50"))


def test_a_config_without_the_users_layer_is_refused_though_the_tensors_fit(tmp_path):
    checkpoint = with_types(tmp_path / "model.pth", **{"decoder.layer_cfg": "PreNormLayer"})
    with pytest.raises(InputError, match=r"trained with 'PreNormLayer'.*--import MODULE"):
        load_model(checkpoint, small_config("dab_detr_r50"))


def test_types_that_are_no_parts_ask_for_no_import(tmp_path):
    cfg = small_config("dab_detr_r50")
    weights = build(cfg).state_dict()
    cfg.model.backbone.init_cfg = dict(type="Pretrained", checkpoint="absent.pth")
    cfg.model.test_cfg.nms = dict(type="nms")
    native.write(tmp_path / "model.pth", weights, cfg.to_dict(), ("a", "b", "c"))
    for config in (cfg, small_config("dab_detr_r50")):
        load_model(tmp_path / "model.pth", config)

    cfg.model.type = "RetinaNet"
    native.write(tmp_path / "stock.pth", weights, cfg.to_dict(), ("a", "b", "c"))
    with pytest.raises(InputError, match=r"'RetinaNet'.*Give a config"):
        load_model(tmp_path / "stock.pth")


def test_a_file_in_a_package_is_imported_once_beside_custom_imports(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/__init__.py").touch()
    (tmp_path / "project/parts.py").write_text(PARTS)
    import_parts([str(tmp_path / "project/parts.py")])
    __import__("project.parts")  # a second registration would raise


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        ("absent.py", "no such file"),
        ("absent", "No module named 'absent'"),
        ("folder/parts", "give a module's name"),
        ("broken.py", "ZeroDivisionError"),
        ("json.py", "Rename the file"),
    ],
)
def test_a_module_that_cannot_be_imported_is_named(module, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("broken.py", "json.py"):
        (tmp_path / name).write_text("1 / 0")
    with pytest.raises(SystemExit, match=f"--import {module}: .*{cause}"):
        main(["convert", "in.pth", "out.pth", "--import", module])
