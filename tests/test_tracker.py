"""The tracker on made-up detections, and on MOT17's."""

import numpy as np
import pytest
import torch
from helpers import SHARED, needs_shared
from hypothesis import given
from hypothesis import strategies as st
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torchvision.ops import box_iou

from dab_mm import InputError
from dab_mm.association import motion
from dab_mm.association.boxes import iou, xyxy_to_cxcywh
from dab_mm.config_files import read_config
from dab_mm.data import mot_file, mot_sequences
from dab_mm.evaluation.mot_scores import TrackedClip, score_clips
from dab_mm.registry import MODELS
from dab_mm.tracking import TransCenterTracker


def frame(lefts, scores=0.9, labels=0, height=80.0, meta=None, **fields):
    """Boxes 40 pixels wide in a row."""
    boxes = torch.tensor([[x, 0.0, x + 40, height] for x in lefts]).reshape(-1, 4)
    pred = InstanceData(
        bboxes=boxes,
        scores=torch.tensor(scores).expand(len(boxes)),
        labels=torch.tensor(labels).expand(len(boxes)),
        **{name: torch.tensor(values) for name, values in fields.items()},
    )
    return DetDataSample(pred_instances=pred, metainfo=meta)


def ids(tracker, *frames):
    return [tracker.track(sample).instances_id.tolist() for sample in frames]


def eager_tracker(**settings):
    return TransCenterTracker(confirm_frames=1, **settings)


def paper_tracker(**changes):
    return MODELS.build({**read_config("transcenter_r50_mot17").model.tracker, **changes})


@pytest.mark.parametrize("build", [eager_tracker, paper_tracker])
@pytest.mark.parametrize("absence, expected", [(60, 1), (61, 2)])
def test_a_lost_track_is_kept_for_60_frames(build, absence, expected):
    found = ids(build(), frame([0]), *[frame([])] * absence, frame([5]))
    assert found == [[1], *[[]] * absence, [expected]]
    skipping = frame([0], meta=dict(frame_id=0)), frame([5], meta=dict(frame_id=absence + 1))
    assert ids(build(), *skipping) == [[1], [expected]]


def test_a_lost_track_keeps_its_last_box_not_its_first():
    walk = [frame([x]) for x in range(0, 200, 10)]
    assert ids(paper_tracker(), *walk, frame([]), frame([0, 190]))[-1] == [2, 1]


@pytest.mark.parametrize("on", [False, True])
def test_low_scores_continue_a_track_but_start_none(on):
    found = ids(TransCenterTracker(with_low_scores=on), frame([0]), frame([2, 300], scores=0.2))
    assert found == [[1], [1] if on else []]


@pytest.mark.parametrize("on", [False, True])
def test_motion_carries_a_lost_track(on):
    walk = [frame([5 * t] if t not in range(20, 40) else []) for t in range(41)]
    assert ids(eager_tracker(with_motion=on), *walk)[-1] == [1 if on else 2]


def test_a_lost_track_follows_the_camera():
    still = [frame([0, 200, 400, 600])] * 20
    panning = [frame([x + shift for x in (200, 400, 600)]) for shift in (12, 24, 36)]
    frames = *still, *panning, frame([0, 36, 236, 436, 636])
    assert ids(eager_tracker(), *frames)[-1] == [5, 1, 2, 3, 4]


@pytest.mark.parametrize("on", [False, True])
def test_appearance_settles_a_close_call(on):
    red, blue = [1.0, 0.0], [0.0, 1.0]
    frames = frame([0, 16], embeddings=[red, blue]), frame([4, 12], embeddings=[blue, red])
    assert ids(TransCenterTracker(with_appearance=on), *frames)[1] == ([2, 1] if on else [1, 2])


@pytest.mark.parametrize("build", [eager_tracker, paper_tracker])
@pytest.mark.parametrize("on", [False, True])
def test_displacement_follows_a_jump(build, on):
    frames = frame([0], displacements=[[0.0, 0]]), frame([100], displacements=[[-100.0, 0]])
    assert ids(build(with_displacement=on), *frames)[1] == [1 if on else 2]


def test_public_mode_starts_tracks_only_at_public_boxes_and_continues_them_anywhere():
    public = dict(public_bboxes=np.array([[105, 0, 145, 80]]))
    frames = frame([0, 100, 120], meta=public), frame([0, 100], meta=dict(public_bboxes=[]))
    tracker = TransCenterTracker(public=True)
    assert [tracker.track(sample).bboxes[:, 0].tolist() for sample in frames] == [[100], [100]]
    with pytest.raises(InputError, match="no public detections"):
        tracker.track(frame([0]))


def test_flickers_start_no_track_and_take_no_id():
    frames = [frame(lefts) for lefts in ([0], [0, 200], [0], [0, 200], [0, 200], [0])]
    assert ids(TransCenterTracker(), *frames, *[frame([0, 400])] * 3) == [[1]] * 8 + [[1, 2]]


@pytest.mark.parametrize("frame_rate, first_reported", [(1, 0), (3, 1), (7, 2), (60, 2)])
def test_a_slow_clip_confirms_in_fewer_frames(frame_rate, first_reported):
    empty, seen = (frame(lefts, meta=dict(frame_rate=frame_rate)) for lefts in ([], [0]))
    assert ids(TransCenterTracker(), empty, *[seen] * 3)[1:].index([1]) == first_reported


def test_a_model_that_sees_few_frames_of_a_stream_still_reports():
    seen = [frame(lefts, meta=dict(frame_id=100 * n)) for n, lefts in enumerate([[], [0], [0]])]
    assert ids(TransCenterTracker(), *seen) == [[], [1], [2]]


@pytest.mark.parametrize(
    "best, settings, expected",
    [(0.999, {}, [1]), (0.9, {}, [1, 2]), (0.999, dict(score_thr=0.6), [1, 2])],
)
def test_a_middling_score_is_poor_only_from_a_saturated_detector(best, settings, expected):
    tracker = TransCenterTracker()
    tracker.override(**settings)
    assert ids(tracker, *[frame([0, 200], [best, 0.7])] * 5) == [expected] * 5


def test_a_part_of_an_object_starts_no_track():
    sample = frame([0, 0], [0.9, 0.8])
    sample.pred_instances.bboxes[1, 3] = 30
    assert ids(TransCenterTracker(), *[sample] * 5) == [[1]] * 5


@pytest.mark.parametrize("offset, labels", [(0, [0, 0]), (3, [0, 0]), (10, [0, 0]), (3, [0, 1])])
@pytest.mark.parametrize("blank_frames", [0, 1])
def test_an_object_that_is_boxed_twice_has_one_track(offset, labels, blank_frames):
    scores = [[0.9, 0.8], [0.8, 0.9], [0.9, 0.9]] * 3
    walk = [frame([2 * t, 2 * t + offset], scores[t], labels) for t in range(9)]
    found = ids(TransCenterTracker(), *[frame([])] * blank_frames, *walk)
    assert found[3:] == [[1]] * (6 + blank_frames)


@pytest.mark.parametrize("run", [1, 5])
@pytest.mark.parametrize("blank_frames", [0, 1])
def test_a_car_that_is_a_truck_in_turn_keeps_its_id_and_class(run, blank_frames):
    tracker = TransCenterTracker()
    ids(tracker, *[frame([])] * blank_frames)
    found = [tracker.track(frame([5 * t], labels=t // run % 2)) for t in range(40)]
    assert {(each.instances_id.item(), each.labels.item()) for each in found[2:]} == {(1, 0)}


def test_a_wrong_first_class_is_corrected():
    tracker = TransCenterTracker()
    found = [tracker.track(frame([0], labels=int(t > 2))) for t in range(60)]
    assert [each.labels.item() for each in found] == [0] * 36 + [1] * 24
    assert {each.instances_id.item() for each in found} == {1}


def test_a_rider_and_a_bicycle_stay_two_when_either_is_missed():
    tracker, pairs = TransCenterTracker(), set()
    for t in range(30):
        labels = [[0, 1], [0], [1], [1, 0], [1], [0]][t % 6]
        tracks = tracker.track(frame([3 * t + 8 * label for label in labels], labels=labels))
        assert tracks.labels.tolist() == labels
        pairs |= set(zip(tracks.instances_id.tolist(), labels, strict=True))
    assert pairs == {(1, 0), (2, 1)}


def test_objects_of_two_classes_cross_without_a_loss():
    crossing = [frame([4 * t, 120 - 4 * t], labels=[0, 1]) for t in range(30)]
    assert ids(TransCenterTracker(), *crossing) == [[1, 2]] * 30


@pytest.mark.parametrize("absence, height", [(0, 50.0), (30, 80.0)])
def test_another_object_in_a_tracks_place_gets_its_own_id(absence, height):
    others = [frame([0], labels=1, height=height)] * 3
    found = ids(TransCenterTracker(), frame([0]), *[frame([])] * absence, *others)
    assert found[-3:] == [[], [], [2]]


@pytest.mark.parametrize("height", [0.0, -3.0, float("nan"), float("inf")])
def test_tracking_goes_on_after_an_impossible_box(height):
    assert ids(TransCenterTracker(), frame([0]), frame([0], height=height), frame([0]))[1:] == [
        [],
        [1],
    ]


def test_each_clip_and_each_tracker_starts_afresh():
    def clip(video, first, lefts):
        return [frame(lefts, meta=dict(video_id=video, frame_id=first + t)) for t in range(3)]

    one, other = TransCenterTracker(), TransCenterTracker()
    a, b = clip("a", 0, [0, 100]), clip("b", 40, [100, 300, 0])
    assert ids(one, *a, *b, *a, *a) == [[1, 2]] * 3 + [[1, 2, 3]] * 3 + [[1, 2]] * 6
    assert ids(other, frame([500])) == [[1]]
    other.reset()
    assert ids(other, frame([0])) == [[1]]


detection = st.tuples(st.integers(0, 120), st.floats(0, 1, width=32), st.integers(0, 1))


@given(st.lists(st.lists(detection, min_size=1, max_size=6), max_size=10), st.booleans())
def test_a_frame_never_holds_an_id_twice_nor_a_short_track_two_classes(frames, with_motion):
    tracker, classes = TransCenterTracker(with_motion=with_motion), {}
    for detections in frames:
        tracks = tracker.track(frame(*zip(*detections, strict=True)))
        assert len(tracks.instances_id.unique()) == len(tracks)
        for id, label in zip(tracks.instances_id.tolist(), tracks.labels.tolist(), strict=True):
            assert classes.setdefault(id, label) == label
    assert sorted(classes) == list(range(1, len(classes) + 1))


def test_iou_equals_torchvisions():
    boxes = (torch.rand(20, 2, 2).double().sort(1).values * 50).flatten(1)
    found = iou(xyxy_to_cxcywh(boxes[:8].numpy()), xyxy_to_cxcywh(boxes.numpy()))
    np.testing.assert_allclose(found, box_iou(boxes[:8], boxes), atol=1e-12)


def test_motion_filter_equals_the_matrix_form():
    random = np.random.default_rng(0)
    states = motion.initiate(np.full((1, 4), 7.0))
    mean, covariance = np.array([7.0, 0.0]), np.diag([0.03**2, 1.0])
    for seconds, x in random.uniform(0.1, 1, (5, 2)):
        states = motion.update(motion.predict(states, seconds), np.full((1, 4), x))
        step = np.array([[1, seconds], [0, 1]])
        mean, covariance = (
            step @ mean,
            step @ covariance @ step.T + seconds * np.diag([0.003, 0.03]),
        )
        gain = covariance[0] / (covariance[0, 0] + 0.03**2)
        mean, covariance = mean + gain * (x - mean[0]), covariance - np.outer(gain, covariance[0])
    np.testing.assert_allclose(states[0, :, 0], [*mean, *covariance[0], covariance[1, 1]])


@needs_shared
def test_hota_on_mot17s_public_detections():
    tracker, clips = TransCenterTracker(), []
    for path in mot_sequences.find_sequences(SHARED / "data/MOT17_labels/train"):
        detections, rows = mot_file.read_rows(path / "det/det.txt"), []
        meta = dict(video_id=path.name, frame_rate=mot_sequences.frame_rate(path))
        for number in range(1, detections["frame"].max() + 1):
            found = mot_file.in_frame(detections, number)
            sample = frame(range(len(found)), found["score"].tolist(), meta=meta)
            sample.pred_instances.bboxes = torch.tensor(mot_file.corners(found))
            tracks = tracker.track(sample).numpy()
            columns = tracks.instances_id, tracks.bboxes, tracks.scores, mot_file.PERSON
            rows.append(mot_file.result_rows(number, *columns))
        truth = mot_sequences.read_truth(path / "gt/gt.txt", path.name)
        clips.append(TrackedClip(*truth, np.concatenate(rows)))
    assert score_clips(clips, ["HOTA"]).overall["HOTA"] >= 0.43
