"""The authors' associations against plain transcriptions of their descriptions."""

import numpy as np
import pytest
import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from scipy.optimize import linear_sum_assignment
from torchvision.ops import box_iou, generalized_box_iou

from dab_mm.config_files import read_config
from dab_mm.registry import MODELS
from dab_mm.tracking import TransCenterTracker

HEIGHT, WIDTH, FRAME_RATE = 200, 300, 2


def assign(tracks, detections, cost, limit):
    """The pairs with the least sum of (cost - limit). Staying unmatched costs half the limit."""
    n, m = len(tracks), len(detections)
    costs = np.full((n + m, n + m), limit / 2)
    costs[n:, m:] = 0
    costs[:n, :m] = np.reshape([[cost(t, d) for d in detections] for t in tracks], (n, m))
    pairs = zip(*linear_sum_assignment(costs), strict=True)
    return [(tracks[i], detections[j]) for i, j in pairs if i < n and j < m]


def overlap(function, box, other):
    return function(box[None], other[None]).item()


def claimed(candidates, public_boxes, growth):
    longer, chosen = torch.tensor([0, 0, growth, growth]), set()
    for public in public_boxes:
        free = [d for d in candidates if d["index"] not in chosen]
        overlaps = [overlap(box_iou, public + longer, d["box"] + longer) for d in free]
        if max(overlaps, default=0) > 0:
            chosen.add(free[np.argmax(overlaps)]["index"])
    return [d for d in candidates if d["index"] in chosen]


class Transcription:
    def __init__(self):
        self.tracks, self.count = [], 0

    def begin(self, sleep_frames):
        self.tracks = [track for track in self.tracks if track["missed"] <= sleep_frames]
        active = [track for track in self.tracks if track["missed"] == 0]
        for track in self.tracks:
            track["missed"] += 1
        return active

    def take(self, pairs):
        for track, detection in pairs:
            track.update(box=detection["box"], missed=0)
            track["features"].append(detection["feature"])
            detection["id"] = track["id"]

    def start(self, candidates):
        for detection in candidates:
            if "id" not in detection:
                self.count += 1
                self.tracks.append(dict(id=self.count, features=[]))
                self.take([(self.tracks[-1], detection)])


class V1(Transcription):
    def step(self, detections, shifts, public_boxes):
        def cost(track, detection, shift=1):
            box = detection["box"] + shift * detection["displacement"].repeat(2)
            return 1 - overlap(box_iou, track["box"], box)

        sleepers = [track for track in self.tracks if 0 < track["missed"] <= 60]
        detections = [d for d in detections if d["score"] > 0.5]
        self.take(assign(self.begin(60), detections, cost, 0.5))
        candidates = [d for d in detections if "id" not in d]
        if public_boxes is not None:
            candidates = claimed(candidates, public_boxes, growth=0)
        self.take(assign(sleepers, candidates, lambda t, d: cost(t, d, shift=0), 0.9))
        self.start(candidates)


class V2(Transcription):
    def __init__(self, is_mot20):
        super().__init__()
        self.is_mot20, self.tau = is_mot20, 0.4 if is_mot20 else 0.3

    def step(self, detections, shifts, public_boxes):
        def giou(track, detection):
            box = track["box"] + shifts[track["id"]].repeat(2)
            return overlap(generalized_box_iou, box, detection["box"])

        def first_cost(track, detection):
            return 1 - giou(track, detection) * (1 if self.is_mot20 else detection["score"])

        def waking_cost(track, detection):
            return 1 - overlap(generalized_box_iou, track["box"], detection["box"])

        active = self.begin(2 * FRAME_RATE)
        self.take(assign(active, [d for d in detections if d["score"] > self.tau], first_cost, 0.9))
        left = [track for track in active if track["missed"]]
        weak = [d for d in detections if 0.1 < d["score"] < self.tau]
        self.take(assign(left, weak, lambda t, d: 1 - giou(t, d), 0.4))

        candidates = [d for d in detections if "id" not in d and d["score"] >= self.tau + 0.1]
        if public_boxes is not None:
            if self.is_mot20:
                public_boxes = public_boxes.clamp(min=0).minimum(
                    torch.tensor([WIDTH - 1, HEIGHT - 1] * 2)
                )
            candidates = claimed(candidates, public_boxes, growth=1)
        sleepers = [track for track in self.tracks if track["missed"]]
        for track, detection in assign(sleepers, candidates, waking_cost, 0.9):
            if (torch.stack(track["features"][-10:]).mean(0) - detection["feature"]).norm() <= 2:
                self.take([(track, detection)])
        self.start(candidates)


def crowd(random, num_frames=40, count=8):
    """Objects that wander, change their looks, vanish, and are scored at random."""
    centres = random.uniform(0, (WIDTH, HEIGHT), (count, 2))
    looks = random.normal(0, 1, (count, 4))
    for _ in range(num_frames):
        centres += random.normal(0, 6, centres.shape)
        looks += random.normal(0, 0.4, looks.shape)
        half_sides = random.uniform(20, 28, centres.shape)
        boxes = np.hstack([centres - half_sides, centres + half_sides])
        found = InstanceData(
            bboxes=torch.tensor(boxes),
            scores=torch.tensor(random.uniform(0, 1, count)),
            labels=torch.zeros(count, dtype=torch.long),
            embeddings=torch.tensor(looks),
            displacements=torch.tensor(random.normal(0, 3, (count, 2))),
        )
        public_boxes = boxes + random.normal(0, 25, (count, 1))
        yield found[torch.tensor(random.random(count) < 0.8)], public_boxes[:5]


def stored_v1(public):
    return MODELS.build({**read_config("transcenter_r50_mot17").model.tracker, "public": public})


def v2(benchmark, tau, public):
    thresholds = dict(score_thr=tau, birth_thr=tau + 0.1, match_thr=0.1, wake_thr=0.1)
    return TransCenterTracker(association=f"v2_{benchmark}", public=public, **thresholds)


@pytest.mark.parametrize("public", [False, True])
@pytest.mark.parametrize("version", ["v1", "mot17", "mot20"])
def test_ids_equal_the_transcriptions(version, public):
    if version == "v1":
        tracker, expected = stored_v1(public), V1()
    else:
        expected = V2(is_mot20=version == "mot20")
        tracker = v2(version, expected.tau, public)
    random, ids = np.random.default_rng(0), torch.zeros(0, dtype=torch.long)
    for found, public_boxes in crowd(random):
        columns = found.bboxes, found.scores.tolist(), found.embeddings, found.displacements
        detections = [
            dict(index=index, box=box, score=score, feature=feature, displacement=displacement)
            for index, (box, score, feature, displacement) in enumerate(zip(*columns, strict=True))
        ]
        shifts = torch.tensor(random.normal(0, 5, (len(ids), 2)))
        public_tensor = torch.tensor(public_boxes) if public else None
        expected.step(detections, dict(zip(ids.tolist(), shifts, strict=True)), public_tensor)

        metainfo = dict(frame_rate=FRAME_RATE, ori_shape=(HEIGHT, WIDTH))
        sample = DetDataSample(pred_instances=found, metainfo=metainfo)
        sample.set_metainfo(dict(public_bboxes=public_boxes))
        if version != "v1":
            del found.displacements
            sample.track_displacements = InstanceData(instances_id=ids, displacements=shifts)
        tracks = tracker.track(sample)
        ids = tracks.instances_id
        assert ids.tolist() == [d["id"] for d in detections if "id" in d]
        assert tracks.bboxes.tolist() == [d["box"].tolist() for d in detections if "id" in d]
    assert expected.count > 8
