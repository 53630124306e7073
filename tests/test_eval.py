"""Joining results to ground truth: what fits is scored, and what doesn't is counted or refused."""

import json
import unicodedata

import pytest
from helpers import write_sequence
from hypothesis import given
from hypothesis import strategies as st

from dab_mm import InputError
from dab_mm.cli import main
from dab_mm.commands.evaluate import score_files
from dab_mm.data.names import match_classes, match_files

FILES = ["val/é_0.jpg", "val/é_1.jpg", "val/é_2.jpg"]
CLASSES = ["Traffic light", "person"]


def coco(files=FILES, classes=CLASSES, first_id=1):
    """Each image has a box of each class, in a place of its own."""
    images = [dict(id=n, file_name=name, width=500, height=500) for n, name in enumerate(files)]
    categories = [dict(id=n, name=name) for n, name in enumerate(classes, first_id)]
    annotations = [
        dict(image_id=n, category_id=first_id + k, bbox=[50 * n, 50 * k, 40, 36], score=0.9)
        for n in range(len(files))
        for k in range(len(classes))
    ]
    return dict(images=images, categories=categories, annotations=annotations)


@pytest.fixture
def score_boxes(tmp_path):
    def score(results, truth=None):
        (tmp_path / "truth.json").write_text(json.dumps(truth or coco()))
        (tmp_path / "found.json").write_text(json.dumps(results))
        return score_files(tmp_path / "truth.json", tmp_path / "found.json")

    return score


def counts(report):
    return [(entry["side"], entry["boxes"], entry["of"]) for entry in report["left_out"]]


@pytest.mark.parametrize(
    "spelling",
    [
        lambda name: f"C:\\data\\{name}".replace("/", "\\"),
        lambda name: name.removeprefix("val/"),
        lambda name: name.replace("val/", "photos/"),
        lambda name: name.replace(".jpg", ".PNG"),
        lambda name: unicodedata.normalize("NFD", name),
        str.upper,
    ],
)
def test_files_and_classes_are_joined_however_they_are_spelled(spelling, score_boxes):
    report = score_boxes(coco(list(map(spelling, FILES)), ["traffic_light", "Pedestrian"], 7))
    assert (report["AP"], report["partial"], report["left_out"]) == (100, False, [])


@given(st.sets(st.text("aA/._0", min_size=1, max_size=5), max_size=6), st.randoms())
def test_distinct_names_pair_only_with_themselves(names, random):
    names = [f"x{name}x" for name in sorted(names) if "//" not in name and "/./" not in name]
    shuffled = random.sample(names, len(names))
    for match in (match_files, match_classes):
        pairs = match(dict(enumerate(names)), dict(enumerate(shuffled)))
        assert [shuffled[index] for index in pairs.values()] == names


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("true_first", [0, 1, 5])
@pytest.mark.parametrize("form", ["file_name", "stem", "number"])
def test_yolos_results(form, first, true_first, score_boxes):
    stems = ["002", "000", "001"] if form == "number" else ["b.x1", "c", "a"]
    truth = coco([f"{stem}.jpg" for stem in stems], first_id=true_first)
    records = coco(first_id=first)["annotations"]
    for record in records:
        stem = stems[record["image_id"]]
        forms = dict(stem=dict(image_id=stem), file_name=dict(image_id=0, file_name=f"{stem}.jpg"))
        record.update(forms.get(form) or dict(image_id=int(stem)))
    assert score_boxes(records, truth)["AP"] == 100


def test_ids_as_text_an_image_of_no_size_and_an_area_of_zero(score_boxes):
    truth = coco()
    truth["images"].append(dict(id=9, file_name="blank.jpg", width=None, height=None))
    for box in truth["annotations"]:
        box.update(image_id=str(box["image_id"]), area=0)
    for results in (coco(), truth["annotations"]):
        report = score_boxes(results, truth)
        assert report["AP"] == report["APm"] == 100 and "APs" not in report


def test_a_detector_of_more_classes_is_scored_and_the_rest_counted(score_boxes, tmp_path, capsys):
    report = score_boxes(coco(classes=[*CLASSES, "cat", "dog", "kite"]))
    assert (report["AP"], report["partial"], counts(report)) == (100, True, [("results", 9, 15)])
    main(["eval", str(tmp_path / "truth.json"), str(tmp_path / "found.json")])
    table = capsys.readouterr().out
    assert "all (partial)" in table and "9 of 15 boxes in the results" in table


def test_images_that_one_side_lacks_are_counted(score_boxes):
    assert counts(score_boxes(coco(FILES[:1]))) == [("truth", 4, 6)]
    assert counts(score_boxes(coco(), coco(FILES[:2]))) == [("results", 2, 6)]


@pytest.mark.parametrize(
    "results, cause",
    [
        (coco([name.replace("val", "train") for name in FILES]), "no file name in common"),
        (coco([f"{camera}/{FILES[0]}" for camera in "ab"]), "can't tell which image"),
        (coco(classes=["cat"]), "no class name in common"),
        (coco(first_id=4)["annotations"], "has categories that .* lacks: 4, 5"),
        ([dict(image_id=0, category_id=1, bbox=[0.1, 0.1, 0.5, 0.5], score=1)], "shares of the"),
        (coco() | dict(images=[i | dict(width=250) for i in coco()["images"]]), "differ in size"),
    ],
)
def test_detections_that_do_not_fit_are_refused(results, cause, score_boxes):
    with pytest.raises(InputError, match=f"found.json.*{cause}"):
        score_boxes(results)


def tracks(classes=(-1, -1), frames=range(1, 11), shift=0, speed=12, top=10):
    """An object for each of `classes`. `shift` changes only the frames' numbers."""
    return "".join(
        f"{frame + shift},{n + 1},{10 + speed * frame},{top + 60 * n},30,40,1,{category},1\n"
        for frame in frames
        for n, category in enumerate(classes)
    )


@pytest.fixture
def score_tracks(tmp_path):
    def score(truth, results, labels=None, names=None, stem="walk"):
        sequence = write_sequence(tmp_path / "data/walk", truth, frames=0)
        if labels:
            (sequence / "gt/labels.txt").write_text("\n".join(labels))
        if names:
            (tmp_path / f"{stem}.classes.json").write_text(json.dumps(names))
        (tmp_path / f"{stem}.txt").write_text(results)
        return score_files(sequence, tmp_path / f"{stem}.txt")

    return score


@pytest.mark.parametrize(
    "truth, labels, found, names, note",
    [
        ((2, 1), ["Car", "person"], (1, 3), {1: "person", 3: "car"}, None),
        ((2, 2), ["car", "person"], (-1, -1), {1: "person"}, None),
        ((-1, -1), None, (3, 3), {3: "car"}, "without classes"),
        ((-1, -1), None, (1, 3), {1: "person", 3: "car"}, "without classes"),
        ((-1, -1), None, (3, 3), None, "without classes"),
        ((3, 3), None, (-1, -1), None, "without classes"),
        ((1, 2), ["car", "bus"], (-1, -1), None, "without classes"),
        ((1, 2), None, (3, 6), {3: "car", 6: "bus"}, "without classes"),
        ((1, 2), ["car", "bus"], (0, 1), None, "0 as car, 1 as bus"),
        ((0, 1), None, (1, 2), None, "1 as class 0"),
        ((1, 2), None, (1, 2), None, None),
    ],
)
def test_a_perfect_tracker_whatever_the_classes(truth, labels, found, names, note, score_tracks):
    report = score_tracks(tracks(truth), tracks(found), labels, names)
    assert (report["MOTA"], report["HOTA"], report["left_out"]) == (100, 100, [])
    assert note in report["notes"][0] if note else not report["notes"]


def test_cars_beside_people_are_counted_and_not_scored(score_tracks):
    report = score_tracks(tracks(), tracks((1, 1, 3)), names={1: "person", 3: "car"})
    assert (report["MOTA"], counts(report)) == (100, [("results", 10, 30)])


@pytest.mark.parametrize(
    "truth, results, missed",
    [
        (tracks(), tracks(shift=-1), 0),
        (tracks(shift=-1), tracks(), 0),
        (tracks(speed=0), tracks(speed=0, shift=-1), 0),
        (tracks(), tracks(frames=range(3, 11), shift=-1), 4),
        (tracks(shift=-1), tracks(frames=range(3, 9)), 8),
        (tracks(shift=-1), tracks(frames=range(2, 11), shift=-1), 2),  # it merely starts late
        (tracks(), tracks(frames=range(2, 10)), 4),
        (tracks(), tracks(frames=range(6, 11)), 10),
    ],
)
def test_frames_from_zero_and_trackers_that_start_late(truth, results, missed, score_tracks):
    report = score_tracks(truth, results)
    assert (report["FP"], report["FN"], report["MOTP"]) == (0, missed, 100)
    assert counts(report) == ([("truth", missed, 20)] if missed else [])
    assert report["partial"] == (missed == 10)


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ((tracks(frames=range(6, 11)), tracks()), "frames 1 to 10, but .* only frames 6 to 10"),
        ((tracks(), tracks(top=300), None, None, "other"), "of another sequence"),
        ((tracks((2, 1)), tracks((1, 3)), ["car", "person"]), "class numbers .* don't mean"),
        ((tracks((1, 1, 1, 2)), tracks((1, 1, 1, 3)), ["person", "car", "bus"]), "don't mean"),
        ((tracks((1, 1)), tracks(), ["car"], {1: "person"}), "no class name in common"),
    ],
)
def test_tracks_that_do_not_fit_are_refused(arguments, cause, score_tracks):
    with pytest.raises(InputError, match=cause):
        score_tracks(*arguments)


def test_a_folder_of_results(tmp_path):
    for name, labels in dict(a="car\nbus", a_1="bus\ncar").items():
        write_sequence(tmp_path / "data" / name, tracks((1, 1)), frames=0)
        (tmp_path / "data" / name / "gt/labels.txt").write_text(labels)
        (tmp_path / f"{name}.txt").write_text(tracks())
        (tmp_path / f"{name}.classes.json").write_text(json.dumps({7: labels[:3]}))
    (tmp_path / "b.txt").write_text(tracks())
    report = score_files(tmp_path / "data", tmp_path)
    assert (report["MOTA"], counts(report)) == (100, [("results", 20, 60)])
    with pytest.raises(InputError, match="named after another sequence"):
        score_files(tmp_path / "data/a_1", tmp_path / "a.txt")

    (tmp_path / "a_2.txt").write_text(tracks())
    with pytest.raises(InputError, match=r"may be a\.txt or a_2\.txt"):
        score_files(tmp_path / "data", tmp_path)
    assert score_files(tmp_path / "data", tmp_path / "a_2.txt")["MOTA"] == 100


def test_results_of_the_other_kind_or_in_the_truths_place_get_a_message(tmp_path):
    truth, found, tracked = tmp_path / "truth.json", tmp_path / "found", tmp_path / "tracked"
    for path in (truth, found / "detections.json", tracked / "walk.txt"):
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(coco()))
    with pytest.raises(InputError, match="tracked: has no detections"):
        score_files(truth, tracked)
    with pytest.raises(InputError, match=r"found: holds results\. Give the ground truth first"):
        score_files(found, truth)
