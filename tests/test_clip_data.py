"""MOTChallenge folders, CocoVID and stills as data sets, and the steps for their frames."""

import json
import shutil

import numpy as np
import pytest
import torch
from helpers import write_sequence
from hypothesis import given
from hypothesis import strategies as st
from mmdet.registry import DATASETS
from PIL import Image

from dab_mm import InputError
from dab_mm.config_files import read_config
from dab_mm.data.frame_transforms import Letterbox
from dab_mm.data.mot_file import new_rows, read_rows, write_results
from dab_mm.data.mot_sequences import read_sequence

CLEAN = "1,0,10.5,5,8,20,1,1,1\n1,4,30,6,8,20,1,1,0.5\n3,0,12,5,8,20,1,1,1\n"
SETTINGS = "[Sequence]\nimWidth=64\nframeRate=12.5\nimHeight=48\n"


def pipeline(*steps):
    steps = [dict(type="dab_mm.LoadImage"), dict(type="dab_mm.LoadTrackAnnotations"), *steps]
    return [
        dict(type="TransformBroadcaster", transforms=steps, share_random_params=True),
        dict(type="dab_mm.PackTrackInputs"),
    ]


def dataset_config(folder, *steps, type="dab_mm.MOTDataset", **settings):
    prefix = dict(img_path=str(folder))
    return dict(type=type, data_prefix=prefix, pipeline=pipeline(*steps), **settings)


def dataset(*arguments, **settings):
    return DATASETS.build(dataset_config(*arguments, **settings))


def current_frames(data):
    return [data[index]["data_samples"][0] for index in range(len(data))]


def ids_of(data):
    return [frame.gt_instances.instances_ids.tolist() for frame in current_frames(data)]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "  "),
        CLEAN.replace(",", ", ").replace("\n", ",\n\n"),
        CLEAN.replace(",", ";").replace(".", ",") + ";;;;;;;;",
        "frame,id,x1,y1,w,h,conf,class,visibility\n" + CLEAN,
        "".join(f'"{line}"\n'.replace(",", '","') for line in CLEAN.splitlines()),
        "#frame,id,x\n#####\n# mended a #REF!\n#2,0,1,1,8,9,1,1,1\n"
        + CLEAN.replace("\n", " # OK!\n"),
        "".join(CLEAN.splitlines(True)[index] for index in (2, 0, 1)),
    ],
)
def test_text_as_people_save_it(text, tmp_path):
    (tmp_path / "clean.txt").write_text(CLEAN)
    (tmp_path / "saved.txt").write_bytes(text.encode())
    rows = read_rows(tmp_path / "saved.txt")
    assert rows["box"][0].tolist() == [10.5, 5, 8, 20]
    assert (rows == read_rows(tmp_path / "clean.txt")).all()


@pytest.mark.parametrize(
    "text, cause",
    [
        ("1,1,2,3\n", "a row needs"),
        (CLEAN + "4,1,2,3\n", "line 4: the number of columns"),
        ("\n" + CLEAN + "4,1,,3,4,5,1,1,1\n" + CLEAN, "line 5: could not convert"),
        (CLEAN + "4,1,nan,3,4,5,1,1,1\n", "finite: row 4"),
        (CLEAN + "1.5,1,2,3,4,5,1,1,1\n", "whole numbers"),
        ("#REF!,1,2,3,4,5,1,1,1\n" + CLEAN, "line 1 holds a spreadsheet's error"),
        (CLEAN + "#N/A\t#N/A\n", "line 4 holds a spreadsheet's error"),
        (CLEAN + "####,1,2,3,4,5,1,1,1\n", "line 4 holds a spreadsheet's error"),
        ("1,1,2,3,4,5,1,#VALUE!,1\n", "line 1 holds a spreadsheet's error"),
        ("1 1 2 3 4 5 #DIV/0!\n", "line 1 holds a spreadsheet's error"),
        ("1,1,0.2,0.3,0.1,0.5\n", "shares of the picture"),
        ("1;1;2,5;3;4;5\n2;1;1.210;3;4;5\n", "a point in line 2 and a comma in line 1"),
        (CLEAN + CLEAN, "id 0 in frame 1"),
        (CLEAN + "2,-1,2,3,4,5,1,1,1\n" * 2, "id -1 is in no track"),
        (CLEAN + "9,1,2,3,4,5,1,1,1\n", "no image for frame 9"),
        (CLEAN + "2000000000,1,2,3,4,5,1,1,1\n", "frames run from 0 to 100,000,000"),
        pytest.param(CLEAN * 5001, "over 10,000 boxes in frame 1", id="crowded"),
    ],
)
def test_faulty_ground_truth_is_named(text, cause, tmp_path):
    with pytest.raises(InputError, match=f"(?s)clip.*{cause}"):
        read_sequence(write_sequence(tmp_path / "clip", text))


def test_class_names_in_other_encodings(tmp_path):
    labels = write_sequence(tmp_path, CLEAN) / "gt/labels.txt"
    labels.write_text("vélo \r\n\r\nbus", "utf-16")
    assert read_sequence(tmp_path).info.class_names == {1: "vélo", 3: "bus"}
    labels.write_text("vélo", "cp1252")
    with pytest.raises(InputError, match=r"labels\.txt: not UTF-8"):
        read_sequence(tmp_path)


number = st.integers(-(10**7), 10**7).map(lambda n: n / 1000)


@given(
    st.lists(st.tuples(st.integers(1, 9), st.integers(0, 2**40), *[number] * 5, st.integers(1, 3)))
)
def test_results_survive_a_round_trip(tmp_path_factory, records):
    table = np.array(sorted(records)).reshape(-1, 8)
    columns = dict(frame=table[:, 0], id=table[:, 1], box=table[:, 2:6], score=table[:, 6])
    rows = new_rows(len(table), **columns, category=table[:, 7])
    write_results(path := tmp_path_factory.mktemp("results") / "clip.txt", rows)
    assert (read_rows(path) == rows).all()


def test_id_zero_is_kept_and_empty_frames_train(tmp_path):
    write_sequence(tmp_path / "clip", "1,4,30,6,8,20,1,1,1\n" + CLEAN.replace("1,4,", "1,9,"))
    assert ids_of(dataset(tmp_path)) == [[4, 0, 9], [], [0]]


def test_what_is_object_ignored_and_background(tmp_path):
    kinds = ["1,1,1", "0,1,1", "1,1,0.05", "0,7,1", "1,3,1"]  # confidence, class, visibility
    text = "".join(f"1,{id},10,5,8,20,{kind}\n" for id, kind in enumerate(kinds))
    data = dataset(write_sequence(tmp_path / "MOT17-02-SDP", text, frames=1))
    (frame,) = current_frames(data)
    assert data.metainfo["classes"] == ("person",)
    assert frame.gt_instances.instances_ids.tolist() == [0]
    assert frame.ignored_instances.instances_ids.tolist() == [2]


@pytest.mark.parametrize(
    "name, visibility, trained", [("cvat", 1, [1, 2]), ("own", 0.6, [2]), ("MOT17-02", 1, [2])]
)
def test_occluded_boxes_are_trained_on_but_not_invisible_ones(
    name, visibility, trained, tmp_path, monkeypatch
):
    logged = []
    monkeypatch.setattr("dab_mm.data.reading.log", lambda text, *_: logged.append(text))
    text = f"1,1,10,5,8,20,1,1,0\n1,2,30,5,8,20,1,1,{visibility}\n"
    assert ids_of(dataset(write_sequence(tmp_path / name, text, frames=1))) == [trained]
    assert ("of 2 boxes, 1 ignored" in "".join(logged)) == (trained == [2])


def test_boxes_without_classes_are_of_the_models_one_class(tmp_path):
    folder = write_sequence(tmp_path / "clip", "1,3,10,5,8,20\n", frames=1)
    assert ids_of(dataset(folder, metainfo=dict(classes=("car",)))) == [[3]]


@pytest.mark.parametrize("rest", ["", ",1,-1,-1,-1", ",1,-4.15,-7.3,0", ",1,0,0,0", ",1,1,-1"])
def test_columns_that_hold_no_class_or_visibility(rest, tmp_path):
    data = dataset(write_sequence(tmp_path / "clip", f"1,3,10,5,8,20{rest}\n", frames=1))
    assert (data.metainfo["classes"], ids_of(data)) == (("person",), [[3]])


def test_classes_are_matched_by_name(tmp_path):
    folder = write_sequence(tmp_path / "clip", "1,1,10,5,8,20,1,3,1\n1,2,9,5,8,20,1,1,1", frames=1)
    assert dataset(folder).metainfo["classes"] == ("person", "class 3")
    (folder / "gt/labels.txt").write_text("car\nbus\npedestrian\n")
    (frame,) = current_frames(dataset(folder, metainfo=dict(classes=("person", "bus", "car"))))
    assert frame.gt_instances.labels.tolist() == [0, 2]
    with pytest.raises(InputError, match=r"has no class cart.*but has bus, car"):
        dataset(folder, metainfo=dict(classes=("person", "cart")))


@pytest.mark.parametrize("images", ["img1/{:06}.jpg", "frames/ä {}.png", "{:08}.JPG"])
@pytest.mark.parametrize("first", [0, 1, 9])
def test_folders_as_people_keep_them(images, first, tmp_path):
    folder = write_sequence(tmp_path / "my clip", CLEAN, images=images, first=first)
    (folder / images.format(first)).with_name(".DS_Store").touch()
    (folder / images.format(first)).with_name("._1.jpg").touch()
    (tmp_path / ".DS_Store").touch()
    assert ids_of(dataset(tmp_path)) == [[0, 4], [], [0]]
    assert read_sequence(folder).images[0] == str(folder / images.format(first))
    for settings in ("\ufeff" + SETTINGS, SETTINGS.replace("12.5", '"12.5"')):
        (folder / "seqinfo.ini").write_text(settings)
        assert read_sequence(folder).frame_rate == 12.5
    (folder / "seqinfo.ini").rename(folder / "SeqInfo.INI")
    assert read_sequence(folder).frame_rate == 12.5


def test_mot17s_copies_are_one_clip_unless_their_detections_are_used(tmp_path):
    for detector in ("DPM", "FRCNN", "SDP"):
        folder = write_sequence(tmp_path / f"MOT17-02-{detector}", CLEAN)
        shutil.copytree(folder / "gt", folder / "det")
        (folder / "det/gt.txt").rename(folder / "det/det.txt")
    assert len(dataset(tmp_path)) == 3
    frames = current_frames(dataset(tmp_path, public=True, test_mode=True))
    assert [len(frame.public_bboxes) for frame in frames] == [2, 0, 1] * 3


def test_pairs_stay_near_and_within_their_half(tmp_path):
    data = dataset(write_sequence(tmp_path / "clip", "", frames=10), half="first")
    pairs = {tuple(f.img_id for f in data[i % 5]["data_samples"]) for i in range(250)}
    assert pairs == {(a, b) for a in range(1, 6) for b in range(1, 6) if abs(a - b) <= 2}


def write_coco(folder, images, annotations, **rest):
    categories = [dict(id=5, name="pedestrian"), dict(id=9, name="car")]
    for image in images:
        Image.new("RGB", (64, 48)).save(folder / f"{image['id']}.jpg")
        image.update(file_name=f"{image['id']}.jpg", width=64, height=48)
    annotations = [dict(bbox=[9, 5, 8, 20], category_id=5) | record for record in annotations]
    coco = dict(images=images, annotations=annotations, categories=categories, **rest)
    (folder / "coco.json").write_text(json.dumps(coco))
    return dict(type="dab_mm.CocoVideoDataset", ann_file=str(folder / "coco.json"))


def test_cocovid_with_frames_from_one_and_out_of_order(tmp_path):
    images = [dict(id=n, video_id=1, frame_id=n) for n in (3, 1, 2)]
    records = [dict(image_id=n, instance_id=n - 1) for n in (1, 2, 3)]
    records.append(dict(image_id=1, instance_id=8, mot_conf=0))
    source = write_coco(tmp_path, images, records, videos=[dict(id=1, name="../a", fps=7)])
    data = dataset(tmp_path, test_mode=True, **source)
    assert ids_of(data) == [[0], [1], [2]]
    found = [(f.frame_id, f.frame_rate, f.clip.name) for f in current_frames(data)]
    assert found == [(index, 7, ".._a") for index in range(3)]


def test_video_joined_with_stills_draws_every_frame_and_simulates_motion(tmp_path):
    view = dict(type="dab_mm.Letterbox", scale=(64, 48))
    write_sequence(tmp_path / "clip", CLEAN)
    records = [dict(image_id=1), dict(image_id=1, iscrowd=1), dict(image_id=2, category_id=9)]
    people = dict(metainfo=dict(classes=("person",)), filter_cfg=dict(filter_empty_gt=True))
    coco = write_coco(tmp_path, [dict(id=1), dict(id=2)], records) | people
    person = dict(tag="person", fbox=[9, 5, 20, 30], vbox=[9, 5, 20, 20])
    others = [{"vbox": [9, 5, 3, 3]}, {"extra": {"ignore": 1}}, {"tag": "mask"}]
    line = json.dumps(dict(ID="2", gtboxes=[person, *(person | other for other in others)]))
    (tmp_path / "a.odgt").write_text(line + "\n\n")
    crowd = dict(type="dab_mm.CrowdHumanDataset", ann_file=str(tmp_path / "a.odgt"))

    parts = [dataset_config(tmp_path, view, **source) for source in ({}, coco, crowd)]
    data = DATASETS.build(dict(type="ConcatDataset", datasets=parts))
    counts = [(len(f.gt_instances), len(f.ignored_instances)) for f in current_frames(data)]
    assert counts == [(2, 0), (0, 0), (1, 0), (1, 1), (1, 2)]
    current, previous = (frame.gt_instances for frame in data[4]["data_samples"])
    assert current.instances_ids.tolist() == previous.instances_ids.tolist()
    assert 0 < (current.bboxes - previous.bboxes).abs().max() < 10


@pytest.fixture(scope="module")
def grey_boxes(tmp_path_factory):
    """Twelve boxes, each filled with a grey that tells its id."""
    corners = [(x, y) for x in range(2, 60, 16) for y in range(2, 44, 16)]
    rows = "".join(f"1,{id},{x},{y},12,{6 + id % 7},1,1,1\n" for id, (x, y) in enumerate(corners))
    folder = write_sequence(tmp_path_factory.mktemp("grey"), rows, 1, "img1/{}.png")
    image = Image.new("L", (64, 48))
    for id, (x, y) in enumerate(corners):
        image.paste(10 * id + 130, (x, y, x + 12, y + 6 + id % 7))
    image.save(folder / "img1/1.png")
    return folder


@pytest.mark.parametrize(
    "step",
    [
        dict(type="RandomAffine", max_translate_ratio=0.5, max_rotate_degree=0, max_shear_degree=0),
        dict(type="RandomShift", prob=1, max_shift_px=30),
        dict(type="FilterAnnotations", min_gt_bbox_wh=(1, 9), keep_empty=False),
        dict(type="RandomCrop", crop_size=(30, 30), allow_negative_crop=True),
        dict(type="RandomFlip", prob=1.0),
        dict(type="dab_mm.Letterbox", scale=(128, 80), zoom=0.3, shift=0.2),
    ],
    ids=lambda step: step["type"],
)
@given(st.integers(0, 1000))
def test_ids_follow_their_boxes(grey_boxes, step, seed):
    np.random.seed(seed)
    item = dataset(grey_boxes, step)[0]
    for image, frame in zip(item["inputs"], item["data_samples"], strict=True):
        truth = frame.gt_instances
        corners = truth.bboxes.view(-1, 2, 2).clamp(min=0).minimum(torch.tensor(image.shape[:0:-1]))
        large = (corners.diff(dim=1) > 3).all(2)[:, 0]
        x, y = corners[large].mean(1).long().T
        assert image[0, y, x].tolist() == (10 * truth.instances_ids[large] + 130).tolist()


@pytest.mark.parametrize(
    "size, content", [((1080, 1920), (0, 14, 1088, 626)), ((480, 640), (0, 0, 853, 640))]
)
def test_letterbox(size, content):
    results = Letterbox((1088, 640))(dict(img=np.full((*size, 3), 9, np.uint8)))
    assert results["content_box"] == content
    assert Image.fromarray(results["img"]).getbbox() == content


def test_the_training_pipeline_gives_distinct_frames_one_view(tmp_path):
    rows = "".join(f"{frame},1,10,5,8,20,1,1,1\n" for frame in (1, 2, 3))
    config = dataset_config(write_sequence(tmp_path / "clip", rows))
    data = DATASETS.build(config | dict(pipeline=read_config("transcenter_demo").train_pipeline))
    np.random.seed(0)
    for _ in range(40):
        current, previous = data[1]["data_samples"]
        same_box = torch.equal(current.gt_instances.bboxes, previous.gt_instances.bboxes)
        assert same_box == (current.img_id != previous.img_id)
