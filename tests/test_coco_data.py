"""COCO files and folders as users have them."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmdet import evaluation
from PIL import Image

from dab_mm import InputError
from dab_mm.data.coco_dataset import CocoDataset
from dab_mm.data.coco_file import CocoFile
from dab_mm.data.folders import Split, find_splits
from dab_mm.data.reading import reading_once
from dab_mm.evaluation.coco_metric import CocoMetric

BOXES = {"a": [0, 0, 20, 20], "b": [30, 30, 20, 40], "c": [60, 5, 30, 10]}


def coco(ids, image_id=1):
    """One image with a box of each class in `ids`, without any of the optional fields."""
    return dict(
        images=[dict(id=image_id, file_name="x.jpg", width=100, height=100)],
        categories=[dict(id=category_id, name=name) for name, category_id in ids.items()],
        annotations=[
            dict(id=index, image_id=image_id, category_id=category_id, bbox=BOXES[name])
            for index, (name, category_id) in enumerate(ids.items())
        ],
    )


def written(folder, contents, encoding="utf-8"):
    path = folder / "file.json"
    path.write_text(json.dumps(contents), encoding)
    return str(path)


@pytest.fixture
def logged(monkeypatch):
    messages = []
    monkeypatch.setattr("dab_mm.data.reading.log", lambda text, *_: messages.append(text))
    return messages


def scores(path, found="abc", image_id=1, **settings):
    """The metrics of a model of the classes a, b and c that finds exactly the `found` boxes."""
    metric = CocoMetric(path, classwise=True, **settings)
    metric.dataset_meta = dict(classes=tuple(BOXES))
    boxes = torch.tensor([BOXES[name] for name in found]).float()
    boxes[:, 2:] += boxes[:, :2]
    labels = torch.tensor(["abc".index(name) for name in found])
    pred = dict(bboxes=boxes, labels=labels, scores=torch.ones(len(found)))
    metric.process({}, [dict(img_id=image_id, ori_shape=(100, 100), pred_instances=pred)])
    return metric.evaluate(1)


@given(
    names=st.lists(st.sampled_from("abc"), min_size=1, unique=True),
    ids=st.permutations([0, 3, 7, 12]),
    id_type=st.sampled_from([int, str]),
)
def test_classes_match_by_name(tmp_path_factory, names, ids, id_type):
    contents = coco(dict(zip(names, map(id_type, ids), strict=False)), id_type(51))
    path = written(tmp_path_factory.mktemp("coco"), contents)
    folder = Path(path).parent
    Image.new("RGB", (100, 100)).save(folder / contents["images"][0]["file_name"])
    dataset = CocoDataset(
        ann_file=path, metainfo=dict(classes=tuple(BOXES)), data_prefix=dict(img=str(folder))
    )
    for instance in dataset.get_data_info(0)["instances"]:
        assert instance["bbox"][:2] == BOXES["abc"[instance["bbox_label"]]][:2]
    assert scores(path, image_id=id_type(51))["coco/bbox_mAP"] == 1


def test_scores_by_class_carry_the_right_names(tmp_path):
    found = scores(written(tmp_path, coco(dict(c=7, a=12, b=3))), found="a")
    assert [found[f"coco/{name}_precision"] for name in "abc"] == [1, 0, 0]


@given(seed=st.integers(0, 999), per_image=st.sampled_from([3, 40, 400]))
def test_metrics_equal_mmdetections(tmp_path_factory, seed, per_image):
    """With crowds, equal scores, an empty image, and more detections than the lowest cap."""
    random, contents = np.random.default_rng(seed), coco(dict(a=1, b=2, c=3))
    contents["images"] = [{**contents["images"][0], "id": id} for id in (9, 2, 5)]
    boxes = random.integers(1, 130, (3, 12, 4)).astype(float)
    contents["annotations"] = [
        dict(id=n + 1, image_id=(9, 2)[n // 12], category_id=1 + n % 2, bbox=box, iscrowd=n == 5)
        | dict(area=box[2] * box[3] * 0.7)
        for n, box in enumerate(boxes[:2].reshape(-1, 4).tolist())
    ]
    path = written(tmp_path_factory.mktemp("coco"), {"info": {}, **contents})
    metrics = [kind(path, classwise=True) for kind in (CocoMetric, evaluation.CocoMetric)]
    for image_id, true in zip((9, 2, 5), boxes, strict=True):
        near = true[random.integers(12, size=per_image)] * random.uniform(0.9, 1.1, (per_image, 4))
        pred = dict(
            bboxes=torch.tensor(np.c_[near[:, :2], near[:, :2] + near[:, 2:]]).float(),
            scores=torch.tensor(random.integers(10, size=per_image) / 10),
            labels=torch.tensor(random.integers(3, size=per_image)),
        )
        for metric in metrics:
            metric.dataset_meta = dict(classes=tuple(BOXES))
            metric.process({}, [dict(img_id=image_id, ori_shape=(1, 1), pred_instances=pred)])
    found, expected = (metric.evaluate(3) for metric in metrics)
    assert found == pytest.approx(expected, abs=0, nan_ok=True)


def test_empty_box_and_byte_order_mark(tmp_path):
    contents = coco(dict(a=1, b=2, c=3))
    contents["annotations"].append(dict(id=9, image_id=1, category_id=1, bbox=[5, 5, 0, 9]))
    assert scores(written(tmp_path, contents, "utf-8-sig"))["coco/bbox_mAP"] == 1


def test_numbers_as_text_and_accents_as_macos_stores_them(tmp_path):
    contents = coco(dict(a=1, b=2))
    contents["categories"][0]["name"] = "e\u0301"
    contents["images"][0].update(width="100", height="100.0")
    contents["annotations"][0].update(bbox=["0", "0", "20.5", "20"], iscrowd="0", area=None)
    file = CocoFile(written(tmp_path, contents))
    assert file.get_cat_ids(["b", "\u00e9"]) == [2, 1]
    assert [file.imgs[1][side] for side in ("width", "height")] == [100, 100]
    assert [file.anns[1][key] for key in ("bbox", "iscrowd", "area")] == [[0, 0, 20.5, 20], 0, 410]


def training_set(folder, contents, **settings):
    Image.new("RGB", (100, 80)).save(folder / "x.jpg")
    place = dict(ann_file=written(folder, contents), data_prefix=dict(img=str(folder)))
    return CocoDataset(**place, metainfo=dict(classes=("A", "b")), **settings)


def test_training_keeps_boxes_of_no_area_and_counts_what_it_drops(tmp_path, logged):
    contents = coco(dict(a=1, b=2, c=3))
    contents["images"][0].update(width=None, height=None)
    contents["images"].append(dict(id=2, file_name="x.jpg", width=100, height=80))
    first = contents["annotations"][0]
    first["area"] = 0
    changes = dict(bbox=[5, 80, 9, 9]), dict(bbox=[5, 5, 0.5, 9]), dict(ignore=1), dict(iscrowd=1)
    contents["annotations"] += [first | change for change in changes]
    data = training_set(tmp_path, contents, filter_cfg=dict(filter_empty_gt=True))
    item = data.get_data_info(0)
    assert (item["width"], item["height"]) == (100, 80)
    assert [box["ignore_flag"] for box in item["instances"]] == [0, 0, 1]
    assert logged[-2].endswith(
        "of 7 boxes, 1 dropped for their class, 1 dropped as outside their image, 1 dropped as "
        "under a pixel wide or high, 1 dropped as marked 'ignore', 1 ignored as crowds"
    )
    assert "of 2 images, 1 dropped" in logged[-1]


@pytest.mark.parametrize(
    "box, cause",
    [([0.1, 0.2, 0.5, 1], "shares of the picture"), ([200, 0, 9, 9], "no box is left")],
)
def test_training_without_usable_boxes_is_refused(box, cause, tmp_path):
    contents = coco(dict(a=1))
    contents["images"][0]["height"] = 80
    contents["annotations"][0]["bbox"] = box
    with pytest.raises(InputError, match=cause):
        training_set(tmp_path, contents)


def test_reading_once_shares_a_parse_only_while_it_is_valid(tmp_path, logged):
    contents = coco(dict(a=1))
    contents["annotations"][0]["area"] = 0
    path = written(tmp_path, contents)
    with reading_once():
        first = CocoFile(path)
        first.get_cat_ids(["a", "new"])
        with reading_once():
            second = CocoFile(path)
        assert second.anns[1] is first.anns[1] and second.classes == ("a",)
        written(tmp_path, coco(dict(a=1, b=2)))
        changed = CocoFile(path)
        assert changed.classes == ("a", "b")
    assert len(logged) == 1
    assert CocoFile(path).anns[1] is not changed.anns[1]


@pytest.mark.parametrize("settings", [{}, dict(metric_items=["mAP"])])
def test_result_files_replace_only_their_own(settings, tmp_path):
    path = written(tmp_path, coco(dict(a=1, b=2, c=3)))
    (tmp_path / "found.bbox.json").write_text("mine")
    for found in ("a", "abc"):
        metrics = scores(path, found, outfile_prefix=str(tmp_path / "found"), **settings)
    assert metrics["coco/bbox_mAP"] == 1
    assert (tmp_path / "found.bbox.json").read_text() == "mine"
    assert len(json.loads((tmp_path / "found_2.bbox.json").read_text())) == 3


def test_misspelled_class_is_named(tmp_path):
    path = written(tmp_path, coco(dict(a=1, b=2)))
    with pytest.raises(InputError, match="has no class bb"):
        CocoDataset(ann_file=path, metainfo=dict(classes=("a", "bb")))


@pytest.mark.parametrize("parent", ["things", "a"])
def test_unused_parent_category_is_no_class(parent, tmp_path):
    contents = coco(dict(b=2, a=1))
    for category in contents["categories"]:
        category["supercategory"] = parent
    contents["categories"].append(dict(id=0, name=parent, supercategory="none"))
    assert CocoFile(written(tmp_path, contents)).classes == ("a", "b")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda file: file.pop("images"), "'images' is missing"),
        (lambda file: file["images"][0].pop("file_name"), "width or height: 1"),
        (lambda file: file["images"][0].update(width="n/a"), "width or height: 1"),
        (lambda file: file["annotations"][0].update(bbox=[1, 2]), "not a COCO annotation file"),
        (lambda file: file["annotations"][0].update(image_id=8), "images that it doesn't list: 8"),
        (lambda file: file["categories"][0].update(name=None), "categories without a name: 1"),
        (lambda file: file["categories"].pop(), "categories that it doesn't list: 2"),
        (lambda file: file["categories"][0].update(name="b"), "repeated class names: b"),
    ],
)
def test_faulty_file_is_named(change, cause, tmp_path):
    contents = coco(dict(a=1, b=2))
    change(contents)
    with pytest.raises(InputError, match=rf"file\.json.*{cause}"):
        CocoFile(written(tmp_path, contents))


@pytest.mark.parametrize(
    ("annotations", "images"),
    [
        ("annotations/instances_val2017.json", "val2017"),
        ("annotations/instances_val2017.json", "images/val2017"),
        ("annotations/val.json", "images"),
        ("valid/_annotations.coco.json", "valid"),
    ],
)
def test_folder_layouts(annotations, images, tmp_path):
    (tmp_path / images).mkdir(parents=True)
    (tmp_path / annotations).parent.mkdir(exist_ok=True)
    (tmp_path / annotations).touch()
    assert find_splits(tmp_path) == {"val": Split(tmp_path / annotations, tmp_path / images)}
