"""Training and testing through our tools and through MMDetection's."""

import json
import pickle
import re
import shutil

import av
import pytest
import torch
from helpers import ROOT, run_script, run_stock_tool, saved, shrunk
from mmdet.apis import DetInferencer, inference_detector, init_detector
from mmengine import Config
from mmengine.runner import Runner
from torch.testing import assert_close

from dab_mm import Detector, InputError, load_model
from dab_mm.cli import main
from dab_mm.config_files import read_config

CLASSES = ("circle", "square", "triangle")


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    """The paper's recipe with a narrow model, for one epoch."""
    cfg = shrunk(read_config("dab_detr_r50"), **{"bbox_head.num_classes": 80})
    cfg.train_cfg.max_epochs = 1
    cfg.randomness = dict(seed=0)
    cfg.param_scheduler[0].milestones = [1]
    for stage in ("train", "val", "test"):
        cfg[f"{stage}_dataloader"].update(num_workers=0, persistent_workers=False)
    path = tmp_path_factory.mktemp("config") / "small.py"
    cfg.dump(path)
    return path


@pytest.fixture(scope="module")
def run(config, shapes):
    def run(command, work_dir, *arguments, data=shapes):
        common = ["--data", data, "--short-side", 64, "--work-dir", work_dir]
        main([command, *map(str, (config, *arguments, *common))])
        return "".join(log.read_text() for log in work_dir.glob("*/*.log"))

    return run


@pytest.fixture(scope="module")
def trained(run, tmp_path_factory):
    work_dir = tmp_path_factory.mktemp("trained")
    run("train", work_dir)
    return work_dir / "epoch_1.pth"


def with_own_boxes(checkpoint, shapes, folder):
    """A copy of `shapes` whose validation truth is what the model finds, so that its AP is 1."""
    data = shutil.copytree(shapes, folder / "own_boxes")
    val, detector = json.loads((data / "annotations/val.json").read_text()), Detector(checkpoint)
    val["annotations"] = []
    for image in val["images"]:
        found = detector(data / "images" / image["file_name"])
        for (x, y, right, bottom), label in zip(found.boxes.tolist(), found.labels, strict=True):
            box = dict(category_id=int(label) + 1, bbox=[x, y, right - x, bottom - y])
            val["annotations"].append(dict(box, image_id=image["id"]))
    (data / "annotations/val.json").write_text(json.dumps(val))
    return data


def logged_ap(log):
    return float(re.findall(r"coco/bbox_mAP: (\S+)", log)[-1])


def test_checkpoint_is_plain_and_carries_config_and_classes(trained):
    assert saved(trained)["meta"]["dab_mm"]["format_version"] == 1
    model = load_model(trained)
    assert model.dataset_meta["classes"] == CLASSES
    assert model.bbox_head.num_classes == 3


def test_resume_goes_on_with_optimiser_and_schedule(run, trained, tmp_path):
    run("train", tmp_path, "--resume", trained, "--cfg-options", "train_cfg.max_epochs=2")
    run("train", tmp_path, "--resume", "--cfg-options", "train_cfg.max_epochs=3")
    assert not (tmp_path / "epoch_1.pth").exists()
    last = saved(tmp_path / "epoch_3.pth")
    assert last["meta"]["iter"] == 12
    assert {float(state["step"]) for state in last["optimizer"]["state"].values()} == {12}
    assert last["optimizer"]["param_groups"][-1]["lr"] == pytest.approx(1e-5)


def test_resume_with_nothing_to_resume_starts_from_load_from(run, trained, tmp_path):
    options = [f"load_from={trained}", "optim_wrapper.optimizer.lr=0.0"]
    run("train", tmp_path, "--resume", "--cfg-options", *options)
    assert_close(saved(tmp_path / "epoch_1.pth")["state_dict"], saved(trained)["state_dict"])


def test_weights_alone_cannot_be_resumed(run, trained, tmp_path):
    main(["convert", str(trained), str(tmp_path / "weights.pth")])
    with pytest.raises(SystemExit, match="can't be resumed"):
        run("train", tmp_path, "--resume", tmp_path / "weights.pth")


def test_resume_runs_no_stored_config(run, trained, tmp_path):
    checkpoint = saved(trained)
    checkpoint["meta"]["config"] = checkpoint["meta"]["cfg"] = f"open('{tmp_path}/ran', 'w')"
    torch.save(checkpoint, tmp_path / "edited.pth")
    assert "resumed epoch: 1" in run("train", tmp_path, "--resume", tmp_path / "edited.pth")
    assert not (tmp_path / "ran").exists()


def test_fine_tuning_keeps_what_fits_and_names_the_rest(run, trained, tmp_path):
    options = [f"load_from={trained}", "optim_wrapper.optimizer.lr=0.0", "model.num_queries=7"]
    unfetchable = "model.backbone.pretrained=absent.pth"  # overwritten, so never read
    log = run("train", tmp_path, "--cfg-options", *options, unfetchable)
    assert "query_embedding.weight ([12, 4] in the file, [7, 4] in the model)" in log
    before, after = (saved(path)["state_dict"] for path in (trained, tmp_path / "epoch_1.pth"))
    assert [name for name in before if not torch.equal(before[name], after[name])] == [
        "query_embedding.weight"
    ]


@pytest.mark.parametrize("flags, least_ap", [((), 1), (("--amp", "--auto-scale-lr"), 0.5)])
def test_training_validates_with_and_without_amp(run, trained, shapes, flags, least_ap, tmp_path):
    options = "--cfg-options", f"load_from={trained}", "optim_wrapper.optimizer.lr=0.0"
    data = with_own_boxes(trained, shapes, tmp_path)
    assert logged_ap(run("train", tmp_path, *flags, *options, data=data)) >= least_ap


def test_training_without_a_validation_split(run, shapes, tmp_path):
    data = shutil.copytree(shapes, tmp_path / "data", ignore=lambda *_: ["val.json"])
    assert "no validation data" in run("train", tmp_path, "--val-share=0", data=data)
    assert "that training holds out" in run("test", tmp_path, tmp_path / "epoch_1.pth", data=data)


def test_every_interface_gives_the_same_detections(run, trained, shapes, tmp_path):
    run("test", tmp_path, trained, "--out", tmp_path / "out.pkl", "--show-dir", "pictures")
    expected = pickle.loads((tmp_path / "out.pkl").read_bytes())[0]["pred_instances"]["bboxes"]
    assert len(list(tmp_path.glob("*/pictures/*.png"))) == 4

    image, config = str(shapes / "images/val_0.png"), str(trained.with_name("small.py"))
    for model in (
        load_model(trained, device="cpu"),
        init_detector(config, str(trained), device="cpu"),
    ):
        assert_close(inference_detector(model, image).pred_instances.bboxes, expected)
    for model in (config, None):
        found = DetInferencer(model, str(trained), "cpu")(image)["predictions"][0]["bboxes"]
        assert_close(torch.tensor(found), expected)


@pytest.mark.parametrize("flag, least_ap", [("--tta", 0.2), ("--precision=bf16", 0.5)])
def test_test_flags_keep_the_detections(run, trained, shapes, flag, least_ap, tmp_path):
    """But for those that the flipped image's displace, and those that rounding reorders."""
    data = with_own_boxes(trained, shapes, tmp_path)
    assert logged_ap(run("test", tmp_path, trained, flag, data=data)) > least_ap


def test_testing_stops_on_weights_that_do_not_fit(run, trained, shapes, tmp_path):
    with pytest.raises(SystemExit, match=r"(?s)epoch_1\.pth doesn't fit.*query_embedding"):
        run("test", tmp_path, trained, "--cfg-options", "model.num_queries=7")

    data = shutil.copytree(shapes, tmp_path / "data")
    annotations = data / "annotations/val.json"
    annotations.write_text(annotations.read_text().replace("circle", "disc"))
    with pytest.raises(SystemExit, match=r"has no class circle.*but has disc"):
        run("test", tmp_path, trained, data=data)


def test_mmengines_own_runner_saves_and_resumes_as_ours(trained, tmp_path):
    cfg = Config.fromfile(trained.with_name("small.py"))
    cfg.work_dir = str(tmp_path)
    Runner.from_cfg(cfg).train()
    first = (tmp_path / "epoch_1.pth").read_bytes()
    Runner.from_cfg(cfg).train()
    assert (tmp_path / "earlier_run_1/epoch_1.pth").read_bytes() == first
    cfg.resume, cfg.train_cfg.max_epochs = True, 2
    Runner.from_cfg(cfg).train()
    assert saved(tmp_path / "epoch_2.pth")["meta"]["iter"] == 8
    assert not (tmp_path / "earlier_run_2").exists()


def test_stock_runner_does_not_score_random_weights(trained, tmp_path):
    cfg = Config.fromfile(trained.with_name("small.py"))
    cfg.work_dir = str(tmp_path)
    with pytest.raises(InputError, match="no checkpoint was given"):
        Runner.from_cfg(cfg).test()


def test_mmdetections_train_tool_resumes_and_our_test_tool_scores(trained, shapes, tmp_path):
    config = trained.with_name("small.py")
    options = ["--resume", trained, "--cfg-options", "train_cfg.max_epochs=2"]
    run_stock_tool("train", config, "--work-dir", tmp_path, *options)
    assert saved(tmp_path / "epoch_2.pth")["meta"]["iter"] == 8

    data = with_own_boxes(tmp_path / "epoch_2.pth", shapes, tmp_path)
    arguments = [config, tmp_path / "epoch_2.pth", "--data", data, "--work-dir", tmp_path / "test"]
    run_script(ROOT / "tools/test.py", *arguments)
    assert logged_ap(next(tmp_path.glob("test/*/*.log")).read_text()) == 1


def test_demo_writes_scores_pictures_and_a_checkpoint(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("dab_mm.commands.demo.NUM_IMAGES", {"train": 16, "val": 8})
    monkeypatch.setattr("dab_mm.commands.demo.CLIPS", {"train": (2, 3), "val": (1, 5)})
    main(["demo", "--out", str(tmp_path), "--iterations", "3"])
    printed = capsys.readouterr().out
    assert "on 8 unseen images: AP " in printed and "on 1 unseen clips: HOTA " in printed
    with av.open(str(tmp_path / "tracking/tracks.mp4")) as clip:
        assert len(list(clip.decode(video=0))) == 5
    assert len(list(tmp_path.glob("pictures/*.png"))) == 8
    assert load_model(tmp_path / "model.pth").dataset_meta["classes"] == CLASSES


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "dab_detr_r51"], "no such config file.*dab_detr_r50"),
        (["train", "dab_detr_r50", "--data", "nowhere"], "nowhere: no such folder"),
        (["train", "dab_detr_r50", "--data", "."], "has no labels"),
        (["train", "dab_detr_r50"], "instances_train2017.json"),
        (["test", "detr_r50", "absent.pth"], "absent.pth: no such file"),
    ],
)
def test_mistakes_end_in_one_message(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=message):
        main(arguments)
