"""YOLO, Pascal VOC and COCO folders as their tools write them, and the images that are held out."""

import json
import re
from pathlib import PurePosixPath

import pytest
from helpers import fine_tuning
from hypothesis import given
from hypothesis import strategies as st
from mmdet.registry import DATASETS
from PIL import Image

from dab_mm import InputError
from dab_mm.cli import main
from dab_mm.commands.evaluate import score_files
from dab_mm.config_files import read_config
from dab_mm.data.coco_file import CocoFile
from dab_mm.data.folders import find_splits
from dab_mm.data.hold_out import MAX_HELD_OUT, held_out
from dab_mm.data.images import read_image
from dab_mm.data.splits import read_truth, training_splits
from dab_mm.outputs import Outputs
from dab_mm.training.config import Options, final_config
from dab_mm.training.data_folder import labels_of

WIDTH, HEIGHT = 90, 70
CLASSES = ["cat", "no"]  # YAML's word for False
TRAIN = {"a.1": [("cat", 3, 5, 20, 31), ("no", 0, 0, 90, 70)], "b": [("no", 41, 7, 1, 9)], "c": []}
VAL = {"d": [("cat", 11, 13, 17, 19)]}
SPLIT, UNSPLIT = dict(train=TRAIN, val=VAL), dict(train=TRAIN | VAL)
MANY = {f"p{n}": [(CLASSES[n % 2], n, 5, 30, 30)] for n in range(30)}
NAMES, ROW = "names: [cat, no]\n", "0 0.5 0.5 0.2 0.2\n"


def write(folder, files):
    """`files` has text or bytes by name, or None for an image."""
    for name, contents in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if contents is None:
            Image.new("RGB", (WIDTH, HEIGHT)).save(path)
        else:
            path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return folder


def as_yolo(boxes):
    return "".join(
        f"{CLASSES.index(name)} {(x + w / 2) / WIDTH:.6f} {(y + h / 2) / HEIGHT:.6f} "
        f"{w / WIDTH:.6f} {h / HEIGHT:.6f}\n"
        for name, x, y, w, h in boxes
    )


def as_voc(boxes, size=(WIDTH, HEIGHT), file_name="stale.jpg", more=""):
    objects = "".join(
        f"<object>\n<name>{name}</name>{more}<bndbox><xmin>{x}</xmin><ymin>{y}</ymin>"
        f"<xmax>{x + w}.0</xmax><ymax>{y + h}</ymax></bndbox></object>\n"
        for name, x, y, w, h in boxes
    )
    sides = "<size><width>{}</width><height>{}</height></size>".format(*size)
    return f"<annotation><filename>{file_name}</filename>{sides}{objects}</annotation>"


def as_coco(labels, file_name="{}.jpg", classes=CLASSES):
    images = [
        dict(id=stem, file_name=file_name.format(stem), width=WIDTH, height=HEIGHT)
        for stem in labels
    ]
    boxes = [
        dict(image_id=stem, category_id=classes.index(name), bbox=box, score=1)
        for stem in labels
        for name, *box in labels[stem]
    ]
    categories = [dict(id=id, name=name) for id, name in enumerate(classes)]
    return json.dumps(dict(images=images, annotations=boxes, categories=categories))


def pictures(labels, name):
    return dict.fromkeys(map(name.format, labels))


def pairs(labels, image, label):
    text = as_voc if label.lower().endswith(".xml") else as_yolo
    return pictures(labels, image) | {label.format(stem): text(labels[stem]) for stem in labels}


def listing(labels, line="{}"):
    return "".join(f"{line.format(stem)}\n" for stem in labels)


def boxes_in(data):
    """By split and by the image's stem. Every image must be where it is said to be."""
    found = {}
    for name, split in find_splits(data).items():
        labels = CocoFile(split.annotations, split.name)
        assert all(labels.image_path(id).is_file() for id in labels.imgs)
        found[name] = {
            labels.image_path(id).stem: [
                (labels.class_names[box["category_id"]], *box["bbox"])
                for box in labels.imgToAnns[id]
            ]
            for id in labels.imgs
        }
    return found


@pytest.fixture
def logged(monkeypatch):
    messages = []
    monkeypatch.setattr("dab_mm.data.reading.log", lambda text, *_: messages.append(text))
    return messages


ULTRALYTICS = pairs(TRAIN, "images/train/{}.jpg", "labels/train/{}.txt")
ULTRALYTICS |= pairs(VAL, "images/val/{}.jpg", "labels/val/{}.txt")
ROBOFLOW = pairs(TRAIN, "train/images/{}.jpg", "train/labels/{}.txt")
ROBOFLOW |= pairs(VAL, "valid/images/{}.jpg", "valid/labels/{}.txt")
FLAT = pairs(TRAIN | VAL, "images/{}.jpg", "labels/{}.txt")
VOC = pairs(TRAIN | VAL, "JPEGImages/{}.jpg", "Annotations/{}.xml")
WITH_SPLITS = {
    "ultralytics": ULTRALYTICS
    | {"data.yaml": "path: ../x\ntrain: images/train\nval: images/val\nnames:\n 1: no\n 0: cat"},
    "roboflow": ROBOFLOW
    | {"data.yaml": f"train: ../train/images\nval: ../valid/images\ntest: ../test/images\n{NAMES}"}
    | {"README.roboflow.txt": "It includes 4 images."},
    "windows paths": ROBOFLOW
    | {"pets.YML": f"train: [C:\\me\\train\\images]\nval: C:\\me\\valid\\images\\\nnc: 2\n{NAMES}"},
    "yaml of names": ROBOFLOW | {"data.yaml": NAMES},
    "yaml of lists": FLAT
    | {"data.yaml": f"train: train.txt\nValidation: /gone/val.txt\n{NAMES}"}
    | {"train.txt": listing(TRAIN, "./images/{}.jpg"), "val.txt": listing(VAL, "./images/{}.jpg")},
    "unzipped": {f"pets/{name}": x for name, x in (ULTRALYTICS | {"data.yaml": NAMES}).items()},
    "darknet": pairs(TRAIN | VAL, "obj/{}.jpg", "obj/{}.txt")
    | {"obj.names": "cat\nno\n", "train.txt": listing(TRAIN, "data/obj/{}.jpg")}
    | {"valid.txt": listing(VAL, "D:\\data\\obj\\{}.jpg")},
    "cvat yolo": pairs(TRAIN, "obj_Train_data/{}.jpg", "obj_Train_data/{}.txt")
    | pairs(VAL, "obj_Validation_data/{}.jpg", "obj_Validation_data/{}.txt")
    | {"obj.names": "cat\nno"},
    "voc": VOC
    | pictures(TRAIN, "SegmentationClass/{}.png")
    | {"ImageSets/Main/trainval.txt": listing(TRAIN | VAL), "ImageSets/Main/val.txt": listing(VAL)}
    | {"ImageSets/Main/cat_val.txt": "d 1", "ImageSets/Segmentation/val.txt": "b"},
    "voc in any folders": pairs(TRAIN, "fotos/Training/{}.JPG", "boxen/Training/{}.XML")
    | pairs(VAL, "fotos/validation/{}.png", "boxen/validation/{}.xml"),
    "cvat coco": pictures(TRAIN, "images/Train/{}.jpg")
    | pictures(VAL, "images/Validation/{}.jpg")
    | {"annotations/instances_Train.json": as_coco(TRAIN)}
    | {"annotations/instances_Validation.json": as_coco(VAL)},
}
WITHOUT_SPLITS = {
    "labelimg": pairs(TRAIN | VAL, "{}.JPG", "{}.TXT") | {"classes.txt": "cat\nno\n"},
    "label studio yolo": FLAT | {"notes.json": as_coco({}).replace("images", "info")},
    "val is train": FLAT | {"data.yaml": f"train: images\nval: images\n{NAMES}"},
    "voc beside": pairs(TRAIN | VAL, "train_station/{}.jpg", "train_station/{}.xml"),
    "voc by filename": pictures(TRAIN | VAL, "{}.jpg")
    | {f"x{s}.xml": as_voc(boxes, file_name=f"{s}.jpg") for s, boxes in (TRAIN | VAL).items()},
    "cvat coco": pictures(TRAIN | VAL, "images/default/{}.jpg")
    | {"annotations/instances_default.json": as_coco(TRAIN | VAL)},
    "label studio coco": pictures(TRAIN | VAL, "images/{}.jpg")
    | {"result.json": as_coco(TRAIN | VAL, "..\\..\\media\\upload\\2\\{}.jpg")},
    "labelme": pictures(TRAIN | VAL, "JPEGImages/{}.jpg")
    | pictures(TRAIN | VAL, "Visualization/{}.jpg")
    | {"annotations.json": as_coco(TRAIN | VAL, "JPEGImages/{}.jpg", ["_background_", *CLASSES])},
    "via": pictures(TRAIN | VAL, "photos/{}.jpg") | {"via_export.json": as_coco(TRAIN | VAL)},
}


@pytest.mark.parametrize(
    ("files", "expected"),
    [pytest.param(files, SPLIT, id=name) for name, files in WITH_SPLITS.items()]
    + [pytest.param(files, UNSPLIT, id=name) for name, files in WITHOUT_SPLITS.items()],
)
def test_every_layout_gives_the_same_boxes(files, expected, tmp_path):
    assert boxes_in(write(tmp_path, files)) == expected
    train = find_splits(tmp_path)["train"]
    assert CocoFile(train.annotations, train.name).classes == tuple(CLASSES)
    assert sum(path.is_file() for path in tmp_path.rglob("*")) == len(files)


@pytest.mark.parametrize("layout", ["yaml of lists", "darknet", "voc", "cvat coco"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(layout, encoding, tmp_path):
    files = WITH_SPLITS[layout].items()
    saved = {
        n: x if x is None else f"{x}\n".replace("\n", " \r\n").encode(encoding) for n, x in files
    }
    assert boxes_in(write(tmp_path, saved)) == SPLIT


@pytest.mark.parametrize(
    "row",
    [
        *("0\t0.5\t0.5\t0.2\t0.4", "0;0,5;0,5;0,2;0,4;\n;;;;", "0 0,5 0,5 0,2 0,4"),
        *("0,0.5,0.5,0.2,0.4", "0, 0.5, 0.5, 0.2, 0.4", '"0","0.5","0.5","0.2","0.4"'),
        *("0.0  .5 5E-01 .2 .4", "0 0.5 0.5 0.2 0.4 17", "0 0.4 0.5 0.5 0.3 0.6 0.7"),
    ],
)
def test_rows_as_spreadsheets_and_tools_write_them(row, tmp_path):
    write(tmp_path, {"a.jpg": None, "a.txt": row})
    assert boxes_in(tmp_path) == {"train": {"a": [("class 0", 36, 21, 18, 28)]}}


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_yolo_boxes_are_of_the_upright_photograph(suffix, tmp_path):
    (exif := Image.Exif())[274] = 6
    Image.new("RGB", (HEIGHT, WIDTH)).save(path := tmp_path / f"d.{suffix}", exif=exif)
    write(tmp_path, {"d.txt": as_yolo(VAL["d"]), "classes.txt": "cat"})
    assert boxes_in(tmp_path) == {"train": VAL}
    assert read_image(path).shape[:2] == (HEIGHT, WIDTH)


@pytest.mark.parametrize("size", [(0, 0), ("", ""), (640, 480)])
def test_voc_with_a_wrong_size_and_a_difficult_object(size, tmp_path, logged):
    write(
        tmp_path, {"d.jpg": None, "d.xml": as_voc(VAL["d"], size, more="<difficult>1</difficult>")}
    )
    labels = CocoFile(tmp_path)
    assert (labels.imgs["d.jpg"]["width"], labels.imgs["d.jpg"]["height"]) == (WIDTH, HEIGHT)
    assert (labels.anns[1]["bbox"], labels.anns[1]["iscrowd"]) == ([11, 13, 17, 19], 1)
    assert logged[-1].endswith("<size> is wrong (1): d.xml")


def test_images_without_labels_are_counted_and_our_outputs_are_no_data(tmp_path, logged):
    write(tmp_path, FLAT | {"classes.txt": "cat\nno", "images/e.jpg": None, "logo.png": None})
    write(tmp_path, pairs(VAL, "runs/predict/{}.jpg", "runs/predict/labels/{}.txt"))
    for name, contents in {"images/drawn.jpg": None, "found/all.json": as_coco(VAL)}.items():
        with Outputs(tmp_path, "detect").writing(name) as draft:
            write(draft.parent, {draft.name: contents})
    assert boxes_in(tmp_path) == {"train": TRAIN | VAL | {"e": []}}
    assert {text.split(": ", 1)[1] for text in logged} == {
        "left out, as images without labels (1): logo.png",
        "taken to show no object, as they have no file of labels (1): images/e.jpg",
    }


def test_a_copy_reads_its_own_images_and_a_lone_yaml_those_that_it_names(tmp_path):
    text = f"train: {tmp_path}/old/train/images\nval: {tmp_path}/old/valid/images\n{NAMES}"
    write(tmp_path / "old", ROBOFLOW)
    write(tmp_path / "new", ROBOFLOW | {"data.yaml": text, "valid/labels/d.txt": ""})
    assert boxes_in(tmp_path / "new")["val"] == {"d": []}
    assert boxes_in(write(tmp_path / "alone", {"pets.yaml": text}) / "pets.yaml") == SPLIT


YOLO = ULTRALYTICS | {"data.yaml": f"train: images/train\nval: images/val\n{NAMES}"}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (YOLO | {"labels/val/d.txt": f"{ROW}2{ROW[1:]}"}, "d.txt: line 2: the class 2 has no name"),
        (YOLO | {"labels/val/d.txt": "0 45 35 9 9"}, "d.txt: line 1: 45 is outside 0 to 1"),
        (YOLO | {"labels/val/d.txt": "0 nan 0 1 1"}, "d.txt: line 1: nan is outside 0 to 1"),
        (YOLO | {"labels/val/d.txt": "0 0.5 0.5 0.2"}, "d.txt: line 1: it has 4 numbers"),
        (
            YOLO | {"labels/val/d.txt": "cat 0.5 0.5 1 1"},
            "d.txt: line 1: it must hold only numbers",
        ),
        (YOLO | {"labels/val/b.txt": ROW}, "without an image.*: labels/val/b.txt"),
        (YOLO | {"data.yaml": "names: [cat"}, "data.yaml: broken YAML"),
        (YOLO | {"data.yaml": f"nc: 3\n{NAMES}"}, "data.yaml: nc is 3, but there are 2 names"),
        (YOLO | {"data.yaml": "train: gone\nval: images/val"}, "data.yaml: train names gone"),
        (FLAT | {"classes.txt": "caf\xe9\nno".encode("cp1252")}, "classes.txt: not UTF-8"),
        (FLAT | {"classes.txt": "cat\nno", "obj.names": "no\ncat"}, "obj.names: calls class 0 no"),
        (VOC | {"Annotations/d.xml": "<annotation><obj"}, "d.xml: broken XML"),
        (VOC | {"Annotations/e.xml": as_voc([])}, "without an image.*: Annotations/e.xml"),
        (VOC | {"Annotations/d.xml": as_voc([("", 1, 1, 5, 5)])}, "d.xml: object 1 has no <name>"),
        (VOC | {"Annotations/d.xml": as_voc([("a", 99, 1, 5, 5)], (180, 140))}, "d.xml.*resized"),
        (VOC | {"ImageSets/Main/val.txt": "d\ne"}, "val.txt lists images that don't exist: e"),
        ({"a.json": as_coco(VAL), "b.json": as_coco(VAL)}, "several COCO files.*a.json.*b.json"),
        ({"a.json": as_coco(VAL)[:30]}, "a.json: not a COCO annotation file"),
        ({"a.jpg": None, "notes.txt": "to do"}, "has no labels"),
    ],
)
def test_faults_are_named(files, message, tmp_path):
    with pytest.raises(InputError, match=message):
        boxes_in(write(tmp_path, files))


def hold_out(stems, share=0.2):
    return held_out({stem: f"{stem}.jpg" for stem in stems}, stems, share)


@given(st.sets(st.integers(), min_size=5, max_size=40), st.floats(0.01, 0.99))
def test_both_sides_get_images(stems, share):
    assert share * len(stems) / 2 <= len(hold_out(stems, share)) < len(stems)


@given(st.integers(0, 999))
def test_added_images_move_no_others(seed):
    stems = [f"{seed}_{n}" for n in range(600)]
    assert hold_out(stems[:300]) == hold_out(stems) & set(stems[:300])
    assert 80 < len(hold_out(stems)) < 160


def test_hold_out_of_tiny_and_huge_sets_and_of_augmented_copies():
    assert not hold_out(range(4))
    assert len(hold_out(range(9000))) == MAX_HELD_OUT
    assert hold_out(range(9000)) & set(range(6000)) <= hold_out(range(6000))
    copies = hold_out([f"{n}_jpg.rf.{copy}" for n in range(50) for copy in "abc"])
    assert len(copies) == 3 * len({name.split("_")[0] for name in copies}) > 0


def stems_of(split):
    labels = CocoFile(split.annotations, split.name, split.val_share)
    return {PurePosixPath(image["file_name"]).stem for image in labels.imgs.values()}


@pytest.fixture
def unsplit(tmp_path):
    files = pairs(MANY, "images/{}.png", "labels/{}.txt") | {"classes.txt": "cat\nno"}
    return write(tmp_path / "yolo", files)


def test_every_format_holds_out_the_same_images(unsplit, tmp_path):
    voc = write(tmp_path / "voc", pairs(MANY, "{}.jpg", "{}.xml"))
    coco = write(tmp_path / "coco", {"annotations/val.json": as_coco(MANY)})
    val = hold_out(MANY)
    for splits in map(training_splits, (unsplit, voc, coco)):
        assert (stems_of(splits["train"]), stems_of(splits["val"])) == (MANY.keys() - val, val)
    assert stems_of(training_splits(coco, 0)["train"]) == MANY.keys()
    assert "val" not in training_splits(unsplit, 0)


def test_eval_scores_the_held_out_images_and_says_so(unsplit, tmp_path):
    val = hold_out(MANY)
    found = {stem: MANY[stem] if stem in val else [("cat", 60, 50, 9, 9)] for stem in MANY}
    results = write(tmp_path / "found", {"detections.json": as_coco(found, "images/{}.png")})
    report = score_files(unsplit, results)
    assert (report["AP"], report["partial"], report["left_out"]) == (100, False, [])
    assert f"Only the {len(val)} of 30 images" in report["notes"][0]
    assert score_files(unsplit, results, val_share=0)["AP"] < 50


def test_eval_of_results_for_splits_that_repeat_a_name(tmp_path):
    files = {"annotations/train.json": as_coco(dict(d=[])), "annotations/val.json": as_coco(VAL)}
    write(tmp_path, files | {"images/train/d.jpg": None, "images/val/d.jpg": None})
    write(tmp_path, {"found.json": as_coco({"train/d": [], "val/d": VAL["d"]})})
    assert score_files(tmp_path, tmp_path / "found.json")["AP"] == 100


def test_a_lone_validation_split_is_scored_whole_with_a_warning(tmp_path, logged):
    write(tmp_path, {"annotations/val.json": as_coco(MANY)})
    assert len(read_truth(tmp_path).imgs) == 30
    assert "--val-share 0.2" in logged[0]
    assert read_truth(tmp_path, 0.2).imgs.keys() == hold_out(MANY)


def test_chosen_classes(unsplit):
    config = read_config("dab_detr_r50")
    cfg = final_config(config, Options(data=unsplit, classes=["NO"], val_share=0))
    dataset = DATASETS.build({**cfg.train_dataloader.dataset, "pipeline": []})
    assert (dataset.metainfo["classes"], cfg.model.bbox_head.num_classes) == (("no",), 1)
    assert sum(len(dataset.get_data_info(n)["instances"]) for n in range(30)) == 15
    assert len(labels_of(cfg.train_dataloader.dataset).anns) == 15
    with pytest.raises(InputError, match="no class dog, but cat, no"):
        final_config(config, Options(data=unsplit, classes=["dog"]))


def test_a_tracker_reads_stills_of_any_format(tmp_path):
    cfg = final_config(read_config("transcenter_demo"), Options(data=write(tmp_path, YOLO)))
    clips = DATASETS.build({**cfg.val_dataloader.dataset, "pipeline": []}).clips
    assert [clip.truth["box"].tolist() for clip in clips] == [[[11, 13, 17, 19]]]


def test_a_run_in_its_data_folder_shows_the_table_and_resumes_from_its_config(unsplit):
    work_dir, val = unsplit / "mine", len(hold_out(MANY))
    main(fine_tuning("dab_detr_finetune", unsplit, work_dir, "log_level=INFO"))
    log = next(work_dir.glob("*/*.log")).read_text()
    assert f"{val} of its 30 images are held out" in log
    assert re.search(rf"all boxes +\| +{30 - val} \| +{val} \|\n", log)
    longer = "--resume", "--cfg-options", "train_cfg.max_iters=6"
    main(["train", str(work_dir / "dab_detr_finetune.py"), *longer])
    assert (work_dir / "iter_6.pth").exists()
