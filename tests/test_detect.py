"""`dab_mm.Detector`, ``dab-mm detect`` and ``dab-mm eval`` on its results."""

import json
import pickle
import re
import shutil
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
from helpers import small_config
from mmdet.apis import inference_detector
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import dab_mm
from dab_mm.cli import main
from dab_mm.data.video import video_writer

DETECTORS = ["dab_detr_r50", "detr_r50", "conditional_detr_r50", "dab_detr_finetune"]


@pytest.fixture
def checkpoint(checkpoints):
    return checkpoints("dab_detr_r50")


def run(*arguments):
    main(list(map(str, arguments)))


def detections(folder):
    coco = json.loads((folder / "detections.json").read_text())
    return {
        image["file_name"]: [box for box in coco["annotations"] if box["image_id"] == image["id"]]
        for image in coco["images"]
    }


def test_tool_command_api_and_mmdetection_agree(checkpoint, shapes, tmp_path):
    small_config("dab_detr_r50").dump(tmp_path / "config.py")
    tool = ["--data", shapes, "--work-dir", tmp_path, "--out", tmp_path / "tool.pkl"]
    run("test", tmp_path / "config.py", checkpoint, *tool, "--show-dir", "drawn")
    run("detect", checkpoint, shapes / "images", "--out", tmp_path)
    assert len(list(tmp_path.glob("*/drawn/explanations/*.png"))) == 4
    assert len(list(tmp_path.glob("pictures/*.png"))) == 12

    detector, written = dab_mm.Detector(checkpoint), detections(tmp_path)
    for index, sample in enumerate(pickle.loads((tmp_path / "tool.pkl").read_bytes())):
        path, expected = sample["img_path"], sample["pred_instances"]["bboxes"]
        for source in (path, cv2.imread(path), Image.open(path)):
            np.testing.assert_array_equal(detector(source).boxes, expected)
        stock = inference_detector(detector.model, path).pred_instances
        np.testing.assert_array_equal(stock.bboxes, expected)
        boxes = np.array([box["bbox"] for box in written[f"val_{index}.png"]])
        np.testing.assert_allclose(boxes[:, :2] + boxes[:, 2:], expected[:, 2:], atol=2e-3)


def test_stream_takes_a_folder_a_video_or_one_image(checkpoint, shapes, tmp_path):
    detector, image = dab_mm.Detector(checkpoint), shapes / "images/val_0.png"
    with video_writer(tmp_path / "clip.mp4", 10) as write:
        for _ in range(3):
            write(cv2.imread(str(image)))
    sources = str(shapes / "images"), tmp_path / "clip.mp4", image
    assert [len(list(detector.stream(source))) for source in sources] == [12, 3, 1]


@pytest.mark.parametrize("kind", [dab_mm.Detector, dab_mm.Tracker])
def test_a_threshold_in_percent_is_refused(checkpoint, kind):
    with pytest.raises(dab_mm.InputError, match="between 0 and 1, not 50"):
        kind(checkpoint, score_thr=50)


def test_batches_keep_the_order_and_pair_like_shapes(checkpoint):
    random = np.random.default_rng(0)
    images = [random.integers(0, 256, (*size, 3), np.uint8) for size in [(64, 160), (160, 64)] * 3]
    alone, sizes = dab_mm.Detector(checkpoint)(images), []
    detector = dab_mm.Detector(checkpoint, batch_size=3)
    detector.model.backbone.register_forward_pre_hook(lambda _, x: sizes.append(x[0].shape))
    for found, expected in zip(detector(iter(images)), alone, strict=True):
        np.testing.assert_allclose(found.scores, expected.scores, atol=1e-5)
    assert sizes == [(3, 3, 43, 107), (3, 3, 107, 43)]


def test_classes_threshold_and_plot(checkpoint, shapes):
    path = shapes / "images/val_0.png"
    everything = dab_mm.Detector(checkpoint)(path)
    name, threshold = everything.names[0], np.median(everything.scores)
    found = dab_mm.Detector(checkpoint, classes=[name], score_thr=threshold)(path)
    kept = (np.array(everything.names) == name) & (everything.scores >= threshold)
    np.testing.assert_array_equal(found.boxes, everything.boxes[kept])
    assert (found.plot(score_thr=1) == found.image).all() and (found.plot(0) != found.image).any()
    with pytest.raises(dab_mm.InputError, match=r"no class 'hexagon'.* circle, square, triangle"):
        dab_mm.Detector(checkpoint, classes=["hexagon"])


@pytest.mark.parametrize("name, rows", list(zip(DETECTORS, [2, 1, 2, 1], strict=True)))
def test_explanations(checkpoints, name, rows, shapes, tmp_path):
    run("detect", checkpoints(name), shapes / "images/val_0.png", "--out", tmp_path, "--explain")
    picture = cv2.imread(str(tmp_path / "explanations/val_0.png"))
    assert picture.shape == (480 * rows, 960, 3)
    detector = dab_mm.Detector(checkpoints(name))
    found = detector(shapes / "images/val_0.png")
    assert (detector.explain(found) == picture).all()
    assert (detector.explain(found, len(found) - 1) != picture).any()


@pytest.mark.parametrize("batch_size", [1, 2])
def test_an_image_on_which_anything_fails_costs_no_other_its_results(
    checkpoint, batch_size, tmp_path, capsys, monkeypatch
):
    def failing(function, width, fault, image_of):
        def call(*arguments):
            if any(image.shape[1] == width for image in image_of(arguments[1])):
                raise fault
            return function(*arguments)

        return call

    kind = dab_mm.Detector
    for name, *how in (
        ("_prepare", 41, MemoryError(), lambda image: [image]),
        ("_detect", 43, FloatingPointError(), lambda group: [image for image, _ in group]),
        ("explain", 44, RuntimeError("no attention"), lambda found: [found.image]),
    ):
        monkeypatch.setattr(kind, name, failing(getattr(kind, name), *how))
    for width in range(40, 46):
        Image.new("RGB", (width, 40)).save(tmp_path / f"{width}.png")
    with pytest.raises(SystemExit) as exit:
        run(
            "detect",
            checkpoint,
            tmp_path,
            "--out",
            tmp_path,
            "--explain",
            "--batch-size",
            batch_size,
        )
    causes = r"41\.png: MemoryError\n.*not finite on .*43\.png\n.*44\.png: not explained: no att"
    assert exit.value.code == 1 and re.search(causes, capsys.readouterr().err)
    images = json.loads((tmp_path / "detections.json").read_text())["images"]
    assert {i["file_name"]: i["width"] for i in images} == {f"{w}.png": w for w in (40, 42, 44, 45)}
    assert sorted(path.stem for path in tmp_path.glob("explanations/*")) == ["40", "42", "45"]


def test_links_are_followed_once_and_what_is_skipped_is_counted(checkpoint, tmp_path, capsys):
    for name in ("in/real/a.png", "in/.hidden.png", "elsewhere/b.png", "beside.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (40, 40)).save(tmp_path / name)
    (tmp_path / "in/notes.txt").write_text("Not a picture.")
    for link, target in dict(linked="../elsewhere", double="real", up="..", same=".").items():
        (tmp_path / "in" / link).symlink_to(target)
    for out in ("run1", "run2"):
        run("detect", checkpoint, tmp_path / "in", "--out", tmp_path / "in" / out)
        assert list(detections(tmp_path / "in" / out)) == ["linked/b.png", "real/a.png"]
    skipped = capsys.readouterr().out.split("Skipped: ")[-1].split(".\n")[0]
    assert set(skipped.split("; ")) == {
        "3 linked twice or in a loop",
        "3 written by dab-mm",
        "1 hidden",
        "1 neither picture nor video",
    }
    run("detect", checkpoint, tmp_path / "in/run1/pictures/real", "--out", tmp_path / "asked")
    assert list(detections(tmp_path / "asked")) == ["a.png"]


def test_each_input_and_each_page_has_a_picture_of_its_own(checkpoint, tmp_path):
    folder, sizes = (
        tmp_path / "in",
        {"a.gif": 40, "a.gif.jpg": 42, "b.gif.jpg/c.png": 44, "b.gif": 46},
    )
    for name, width in sizes.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (width, 40)).save(folder / name)
    pages = [Image.new("RGB", (width, 40)) for width in (48, 50)]
    pages[0].save(folder / "scan.tif", save_all=True, append_images=pages[1:])
    run("detect", checkpoint, folder, "--out", tmp_path)
    pictures = filter(Path.is_file, (tmp_path / "pictures").rglob("*"))
    assert sorted(Image.open(path).width for path in pictures) == [40, 42, 44, 46, 48, 50]
    assert Image.open(tmp_path / "pictures/a.gif.jpg").width == 42


def test_a_bad_file_is_named_and_the_rest_are_kept(checkpoint, shapes, tmp_path, capsys):
    folder = tmp_path / "my pictures"
    for name in ("a/ü.jpg", "b/ü.jpg", "cut.jpg"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.open(shapes / "images/val_0.png").save(folder / name)
    (folder / "cut.jpg").write_bytes((folder / "cut.jpg").read_bytes()[:900])
    (folder / "notes.txt").touch()
    with video_writer(folder / "clip.mp4", 5) as write:
        for _ in range(2):
            write(np.zeros((40, 60, 3), np.uint8))
    for _ in range(2):  # the second run must not read the first one's pictures
        with pytest.raises(SystemExit) as exit:
            run("detect", checkpoint, folder, "--out", folder, "--batch-size", 2)
    assert exit.value.code == 1
    assert capsys.readouterr().err.count("cut.jpg: not a readable image") == 2
    frames = ["clip.mp4/000001.jpg", "clip.mp4/000002.jpg"]
    assert list(detections(folder)) == ["a/ü.jpg", "b/ü.jpg", *frames]
    with av.open(str(folder / "pictures/clip.mp4")) as file:
        assert file.streams.video[0].frames == 2
    with pytest.raises(SystemExit, match=r"detections\.json: is not replaced.* another input"):
        run("detect", checkpoint, folder / "pictures", "--out", folder)


@pytest.fixture
def noisy_results(shapes, tmp_path):
    """The true boxes, disturbed: as a plain list, and as a COCO file with other ids and folders."""
    truth = json.loads((shapes / "annotations/train.json").read_text())
    random = np.random.default_rng(0)
    plain = [
        dict(box, bbox=(box["bbox"] + random.normal(0, 2, 4)).tolist(), score=random.random())
        for box in truth["annotations"] * 2
    ]
    named = dict(
        images=[
            dict(id=9 - i["id"], file_name=f"images/{i['file_name']}") for i in truth["images"]
        ],
        categories=[dict(id=-c["id"], name=c["name"]) for c in truth["categories"]],
        annotations=[
            dict(box, image_id=9 - box["image_id"], category_id=-box["category_id"])
            for box in plain
        ],
    )
    (tmp_path / "plain.json").write_text(json.dumps(plain))
    (tmp_path / "detections.json").write_text(json.dumps(named))
    return tmp_path


def test_eval_equals_pycocotools(noisy_results, shapes, capsys):
    truth = shapes / "annotations/train.json"
    scorer = COCOeval(coco := COCO(truth), coco.loadRes(str(noisy_results / "plain.json")), "bbox")
    scorer.evaluate(), scorer.accumulate(), scorer.summarize(), capsys.readouterr()
    for results in (noisy_results / "plain.json", noisy_results):
        run("eval", truth, results, "--json")
        report = json.loads(capsys.readouterr().out)
        found = [report[name] for name in ("AP", "AP50", "AP75", "APs")]
        assert found == pytest.approx(100 * scorer.stats[:4], abs=1e-3) and 0 < found[0] < 100
    run("eval", truth, noisy_results)
    assert f"| triangle    | {report['classes']['triangle']['AP']:.3f}" in capsys.readouterr().out


def test_eval_of_nothing_and_of_the_wrong_files(noisy_results, shapes, capsys):
    (noisy_results / "none.json").write_text("[]")
    run("eval", shapes, noisy_results / "none.json", "--json")
    assert json.loads(capsys.readouterr().out)["AP"] == 0
    shutil.copy(shapes / "annotations/val.json", noisy_results)
    for name, cause in (
        ("detections.json", "no file name in common"),
        ("plain.json", "has images that .*val.json lacks"),
        ("val.json", "not a file of COCO detections.*score"),
    ):
        with pytest.raises(SystemExit, match=cause):
            run("eval", shapes, noisy_results / name)
