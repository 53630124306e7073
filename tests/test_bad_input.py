"""Faults found before the work, and files that would run code."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
from helpers import small_config
from mmdet.registry import METRICS

from dab_mm import Detector, InputError
from dab_mm.cli import main
from dab_mm.data.coco_file import CocoFile

PIXELS = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)


def write_coco(path, boxes, **image):
    coco = dict(
        images=[dict(id=1, file_name="a.png", width=30, height=20) | image],
        annotations=[dict(id=n, image_id=1, category_id=1, bbox=b) for n, b in enumerate(boxes)],
        categories=[dict(id=1, name="größe")],
    )
    path.write_text(json.dumps(coco, ensure_ascii=False, indent=1), "utf-8-sig", newline="\r\n")
    return path


def test_malformed_boxes_are_named(tmp_path):
    boxes = [[1, 1, 5, 5], [1, 1, 5], [float("nan"), 1, 5, 5], None]
    with pytest.raises(InputError, match=r"coco\.json.*annotation 1, 2, 3"):
        CocoFile(write_coco(tmp_path / "coco.json", boxes))


@pytest.mark.parametrize("cap, expected", [(100, 0.663), (150, 1.0)])
def test_the_cap_on_detections_is_printed_and_can_be_set(
    cap, expected, tmp_path, capsys, monkeypatch
):
    boxes = np.array([[10 * n, 0, 8, 8] for n in range(150)])
    path, logged = write_coco(tmp_path / "val.json", boxes.tolist()), []
    monkeypatch.setattr("dab_mm.evaluation.coco_scores.log", logged.append)
    metric = METRICS.build(dict(type="dab_mm.CocoMetric", ann_file=str(path), max_detections=cap))
    metric.dataset_meta = dict(classes=("größe",))
    corners = torch.tensor(np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])).float()
    found = dict(bboxes=corners, scores=torch.ones(150), labels=torch.zeros(150).long())
    metric.process({}, [dict(img_id=1, ori_shape=(20, 30), pred_instances=found)])
    assert metric.evaluate(1)["coco/bbox_mAP"] == expected
    assert f"at most {cap} detections" in logged[0] and "up to 150" in logged[0]

    records = [dict(image_id=1, category_id=1, bbox=box, score=1) for box in boxes.tolist()]
    (tmp_path / "found.json").write_text(json.dumps(records))
    capsys.readouterr()
    main(["eval", str(path), str(tmp_path / "found.json"), "--json", f"--max-detections={cap}"])
    assert json.loads(capsys.readouterr().out)["AP"] == pytest.approx(100 * expected, abs=0.1)


def test_all_faults_are_reported_together_before_training(shapes, tmp_path):
    data = shutil.copytree(shapes, tmp_path / "data")
    (data / "images/train_3.png").unlink()
    val = data / "annotations/val.json"
    val.write_text(val.read_text().replace("circle", "disc"))
    small_config("dab_detr_r50").dump(tmp_path / "config.py")
    flags = ["--data", data, "--work-dir", tmp_path, "--cfg-options", "load_from=absent.pth"]
    with pytest.raises(SystemExit) as exit:
        main(["train", *map(str, (tmp_path / "config.py", *flags))])
    weights, images, classes = exit.value.code.splitlines()
    assert "absent.pth: no such file" in weights
    assert "train.json" in images and "train_3.png" in images
    assert "val.json has no class circle" in classes


@pytest.mark.current_stack
def test_a_workers_error_is_one_line(checkpoints, shapes, tmp_path, monkeypatch):
    # As if the image was damaged after the check.
    monkeypatch.setattr("dab_mm.data.coco_dataset.require_images", lambda *_: None)
    data = shutil.copytree(shapes, tmp_path / "data")
    os.truncate(data / "images/val_2.png", 500)
    small_config("dab_detr_r50").dump(tmp_path / "config.py")
    arguments = tmp_path / "config.py", checkpoints("dab_detr_r50"), "--data", data
    with pytest.raises(SystemExit, match=r"^dab-mm: \S+val_2\.png: not a readable image: .*$"):
        main(["test", *map(str, arguments), "--work-dir", str(tmp_path)])


@pytest.mark.parametrize(
    "option, cause",
    [
        ("model.decoder.type=Nonesuch", "Nonesuch is not in the"),
        ("model.num_querys=5", "num_querys"),
        ("load_from.x=1", "--cfg-options don't fit"),
    ],
)
def test_a_mistyped_setting_is_one_message(option, cause, shapes, tmp_path):
    flags = ["--data", str(shapes), "--work-dir", str(tmp_path), "--cfg-options", option]
    with pytest.raises(SystemExit, match=cause):
        main(["train", "dab_detr_demo", *flags])


def test_an_unknown_device_and_weights_that_give_nan(checkpoints):
    with pytest.raises(InputError, match="device gpu can't be used"):
        Detector(checkpoints("detr_r50"), device="gpu")
    detector = Detector(checkpoints("detr_r50"))
    detector.model.bbox_head.fc_reg.bias.data[0] = torch.nan
    with pytest.raises(FloatingPointError, match="not finite"):
        detector(PIXELS)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("trap", ["pickle", "text", "type", "import", "transform"])
def test_no_command_runs_code_from_a_checkpoint(trap, checkpoints, shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "trap.py").write_text(code := f"open({str(tmp_path / 'sprung')!r}, 'w')\n")
    contents = torch.load(checkpoints("dab_detr_r50"), weights_only=True)
    meta, stored = contents["meta"], contents["meta"]["dab_mm"]["config"]
    opener = dict(type="io.FileIO", file=str(tmp_path / "sprung"), mode="w")
    if trap == "pickle":
        meta["extra"] = Touch(tmp_path / "sprung")
    elif trap == "text":
        meta["cfg"] = meta["config"] = code + meta["cfg"]
        del meta["dab_mm"]
    elif trap == "type":
        stored["model"]["neck"] = opener
    elif trap == "import":
        stored["custom_imports"], stored["model"]["_scope_"] = dict(imports=["trap"]), "trap"
    else:
        stored["test_dataloader"]["dataset"]["pipeline"].append(opener)
    torch.save(contents, "bad.pth")
    cfg = small_config("dab_detr_r50")
    cfg.train_cfg.max_epochs = cfg.train_dataloader.num_workers = (
        cfg.test_dataloader.num_workers
    ) = 0
    cfg.dump("config.py")
    monkeypatch.setattr("dab_mm.commands.export.export_onnx", lambda *_: exit("loaded"))

    tool, image = ["config.py", "--data", str(shapes)], str(shapes / "images/val_0.png")
    for arguments in (
        ["detect", "bad.pth", image, "--out", "out"],
        ["track", "bad.pth", image, "--out", "out"],
        ["convert", "bad.pth", "good.pth"],
        ["export", "bad.pth", "model.onnx"],
        ["test", *tool, "bad.pth"],
        ["train", *tool, "--resume", "bad.pth"],
        ["train", *tool, "--cfg-options", "load_from=bad.pth"],
    ):
        try:
            main(arguments)
        except SystemExit as refusal:
            assert any(word in refusal.code for word in ("bad.pth", "loaded", "more packages"))
        assert not (tmp_path / "sprung").exists()
