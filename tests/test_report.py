"""The report on a detector's mistakes, against pycocotools' and supervision's counts."""

import json
from html.parser import HTMLParser

import cv2
import numpy as np
import pytest
from helpers import write_sequence
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import dab_mm
from dab_mm.cli import main
from dab_mm.evaluation.matching import Ranking
from dab_mm.visualization import mistakes


def write(folder, true, found, classes=("cat", "dog"), files=("a.png",)):
    """Both are lists of (image, label, box, iscrowd or score). Returns the two files."""
    truth = dict(
        info={},
        images=[dict(id=n, file_name=name, width=480, height=240) for n, name in enumerate(files)],
        categories=[dict(id=n, name=name) for n, name in enumerate(classes)],
        annotations=[
            dict(id=id, image_id=n, category_id=k, bbox=box, area=box[2] * box[3], iscrowd=crowd)
            for id, (n, k, box, crowd) in enumerate(true, 1)
        ],
    )
    results = [dict(image_id=n, category_id=k, bbox=box, score=x) for n, k, box, x in found]
    (folder / "truth.json").write_text(json.dumps(truth))
    (folder / "found.json").write_text(json.dumps(results))
    return folder / "truth.json", folder / "found.json"


def report_on(truth, results, **options):
    dab_mm.evaluate(truth, results, report=truth.parent / "report", **options)
    return json.loads((truth.parent / "report/report.json").read_text())


def write_random(folder, is_hard):
    """Hard scenes have crowds, overlapping objects and equal scores. Class 3 has no true box."""
    random, true, found = np.random.default_rng(0), [], []
    for image in range(30):
        for place in range(random.integers(8)):
            box = np.array([place * (15 if is_hard else 100), 0, 50, 50], float)
            label, is_crowd = int(random.integers(3)), int(is_hard and random.random() < 0.15)
            true.append((image, label, box.tolist(), is_crowd))
            for _ in range(random.integers(4)):
                error = random.random()
                guess = label if random.random() < 0.7 else int(random.integers(4))
                moved = box + error * random.uniform(-20, 20, 4)
                score = round(1 - error, 1) if is_hard else 1 - error
                found.append((image, guess, moved.tolist(), score))
    files = [f"{number}.png" for number in range(30)]
    return write(folder, true, found, "abcd", files), true, found


@pytest.mark.parametrize("cap", [2, 100])
def test_counts_and_thresholds_agree_with_pycocotools(cap, tmp_path):
    (truth, results), _, found = write_random(tmp_path, is_hard=True)
    report = report_on(truth, results, max_detections=cap)
    scorer = COCOeval(coco := COCO(truth), coco.loadRes(str(results)), "bbox")
    scorer.params.areaRng, scorer.params.maxDets = [[0, 1e10]], [cap]
    scorer.evaluate()

    def counts(score_thr, **wanted):
        hits = false = objects = 0
        for entry in filter(None, scorer.evalImgs):
            if wanted.items() <= entry.items():
                kept = (np.array(entry["dtScores"]) >= score_thr) & ~entry["dtIgnore"][0]
                hits += (kept & (entry["dtMatches"][0] > 0)).sum()
                false += (kept & (entry["dtMatches"][0] == 0)).sum()
                objects += (np.array(entry["gtIgnore"]) == 0).sum()
        return hits, false, objects - hits

    assert list(report["classes"]) == ["a", "b", "c"]
    rows = [(report["classes"][name], dict(category_id=n)) for n, name in enumerate("abc")]
    for row, wanted in [(report, {}), *rows]:
        hits, false, missed = counts(row["threshold"], **wanted)
        assert (row["TP"], row["FP"], row["FN"]) == (hits, false, missed)
        assert row["precision"] == pytest.approx(100 * hits / (hits + false), abs=1e-3)
        assert row["recall"] == pytest.approx(100 * hits / (hits + missed), abs=1e-3)
        others = (counts(score, **wanted) for score in {score for *_, score in found})
        best = max(200 * tp / (2 * tp + fp + fn) for tp, fp, fn in others)
        assert row["F1"] == pytest.approx(best, abs=1e-3)

    matrix = np.array(report["confusion"]["matrix"])
    for label in range(4):
        hits, false, missed = counts(report["threshold"], category_id=label)
        sums = matrix[label, label], matrix[:, label].sum(), matrix[label].sum()
        assert sums == (hits, hits + false, hits + missed)
    by_image = {f"{n}.png": counts(report["threshold"], image_id=n)[1:] for n in range(30)}
    listed = {image["file_name"]: (image["FP"], image["FN"]) for image in report["images"]}
    assert listed == {name: pair for name, pair in by_image.items() if sum(pair)}
    assert list(map(sum, listed.values())) == sorted(map(sum, listed.values()), reverse=True)
    assert np.mean(report["curves"]["precision_by_recall"]) == pytest.approx(report["AP50"], 1e-4)


def test_the_confusion_matrix_agrees_with_supervision(tmp_path):
    sv = pytest.importorskip("supervision")
    files, true, found = write_random(tmp_path, is_hard=False)
    report = report_on(*files)

    def by_image(boxes):
        rows = np.array([[n, label, x, *box] for n, label, box, x in boxes])
        for part in (rows[rows[:, 0] == image] for image in range(30)):
            corners = sv.xywh_to_xyxy(part[:, 3:])
            yield sv.Detections(corners, confidence=part[:, 2], class_id=part[:, 1].astype(int))

    sides = list(by_image(found)), list(by_image(true))
    expected = sv.ConfusionMatrix.from_detections(*sides, list("abcd"), report["threshold"]).matrix
    matrix = np.array(report["confusion"]["matrix"])
    assert matrix[:-1, :-1].sum() > matrix.trace() > 0
    np.testing.assert_array_equal(matrix, expected)


@given(st.lists(st.tuples(st.floats(0, 1), st.booleans()), min_size=1), st.integers(0, 5))
def test_no_threshold_beats_the_best(detections, never_found):
    scores, is_hit = map(np.array, zip(*detections, strict=True))
    num_true = is_hit.sum() + never_found

    def f1(score_thr):
        kept = scores >= score_thr
        return 2 * is_hit[kept].sum() / max(kept.sum() + num_true, 1)

    best = Ranking(scores, is_hit, num_true).best_threshold(default=0.3)
    assert 0 <= best <= 1 and f1(best) == max(map(f1, scores))


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.text, self.tags, self.pictures = "", set(), []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.pictures += [value for name, value in attributes if name == "src"]

    def handle_data(self, text):
        self.text += text


def test_the_page_marks_the_mistakes_and_keeps_names_as_text(tmp_path, capsys):
    classes, files = ["<script>{{1}}", r"_$\oops$ 猫"], ["<i>&amp;.png", "absent.png"]
    cv2.imwrite(str(tmp_path / files[0]), np.zeros((240, 480, 3), np.uint8))
    hit, missed, false, weak = ([left, 50, 100, 100] for left in (10, 130, 250, 370))
    true = [(0, 0, hit, 0), (0, 1, missed, 0), (1, 1, hit, 0)]
    found = [(0, 0, hit, 0.8), (0, 1, false, 0.9), (0, 1, weak, 0.2)]
    paths = write(tmp_path, true, found, classes, files)
    main(["eval", *map(str, paths), "--report", str(folder := tmp_path / "report")])
    printed = capsys.readouterr().out
    assert "| precision |" in printed and f"The report is {folder / 'index.html'}" in printed
    assert "1 of the worst images could not be drawn" in printed

    page = Page(folder / "index.html")
    assert all(name in page.text for name in (*classes, *files)) and not page.tags & {"script", "i"}
    assert page.pictures == ["curves.png", "confusion.png", "worst_01.jpg"]
    *_, picture = pictures = [cv2.imread(str(folder / name)) for name in page.pictures]
    assert all(pixels.std() > 5 for pixels in pictures)
    palette = np.array([mistakes.HIT, mistakes.MISSED, mistakes.FALSE, (0, 0, 0)])
    left_edges = [picture[200, 2 * box[0]] for box in (hit, missed, false, weak)]
    assert [np.square(palette - pixel).sum(1).argmin() for pixel in left_edges] == [0, 1, 2, 3]


def test_a_report_replaces_only_its_own_files(tmp_path):
    cv2.imwrite(str(tmp_path / "a.png"), np.zeros((240, 480, 3), np.uint8))
    box, folder = [10, 10, 50, 50], tmp_path / "report"
    nothing = report_on(*write(tmp_path, [(0, 0, box, 0)], []))
    assert (nothing["recall"], nothing["FN"]) == (0, 1) and (folder / "worst_01.jpg").exists()
    perfect = report_on(*(files := write(tmp_path, [(0, 0, box, 0)], [(0, 0, box, 0.05)])))
    assert (perfect["F1"], perfect["images"]) == (100, []) and not list(folder.glob("worst*"))

    (folder / "index.html").write_text("mine")
    with pytest.raises(dab_mm.InputError, match=r"index\.html: is not replaced"):
        report_on(*files)
    assert (folder / "index.html").read_text() == "mine" and (folder / "curves.png").exists()


def test_evaluate_returns_what_the_command_prints(tmp_path, capsys):
    files = list(map(str, write_random(tmp_path, is_hard=True)[0]))
    scores = dab_mm.evaluate(*files, max_detections=1)
    assert 0 < scores["AP"] < dab_mm.evaluate(*files)["AP"]
    capsys.readouterr()
    main(["eval", *files, "--max-detections=1", "--json"])
    assert json.loads(capsys.readouterr().out) == scores
    main(["eval", *files, "--max-detections=1"])
    assert capsys.readouterr().out == f"{scores!r}\n"


def test_tracks_and_crowds_alone_get_no_report(tmp_path):
    write_sequence(tmp_path / "a", "1,1,5,5,20,20,1,1,1\n")
    with pytest.raises(dab_mm.InputError, match="not for tracks"):
        dab_mm.evaluate(tmp_path / "a", tmp_path / "a/gt/gt.txt", tmp_path / "report")
    with pytest.raises(dab_mm.InputError, match="has only crowds"):
        report_on(*write(tmp_path, [(0, 0, [10, 10, 50, 50], 1)], []))
