"""What the tracker takes from the picture, from appearance and from learned displacements."""

import subprocess
import sys

import cv2
import numpy as np
import pytest
import torch
from helpers import SHARED, needs_shared
from mmdet.structures import DetDataSample

import dab_mm
from dab_mm.association.camera import CameraMotion
from dab_mm.association.default import DefaultAssociation
from dab_mm.association.frames import Frame
from dab_mm.association.settings import TrackerSettings
from dab_mm.data import mot_file
from dab_mm.data.video import read_frames
from dab_mm.detection.box_features import box_features
from dab_mm.inference.appearance import NUM_STRIPES

NO_BOXES = np.zeros((0, 4))


def frame(lefts, **fields):
    corners = np.reshape([[x, 100.0, x + 40, 180] for x in lefts], (-1, 4))
    return Frame(corners, np.full(len(corners), 0.9), np.zeros(len(corners), int), **fields)


def ids(frames, **settings):
    association = DefaultAssociation(TrackerSettings(**settings))
    return [association.update(each).ids.tolist() for each in frames]


def landscape(seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (40, 80, 3), np.uint8)
    return cv2.resize(coarse, (1200, 600), interpolation=cv2.INTER_CUBIC)


def test_the_core_imports_neither_torch_nor_mmdetection():
    code = "import sys, dab_mm.association.online; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "scipy" in modules and not {"torch", "mmdet", "mmengine"} & set(modules)


@pytest.mark.parametrize("x, y", [(0, 0), (7, 0), (-45, 20), (110, -60)])
def test_the_picture_shows_the_cameras_shift(x, y):
    camera, scene = CameraMotion(), landscape()
    camera.shift(scene[100:460, 200:840], NO_BOXES)
    found = camera.shift(scene[100 - y : 460 - y, 200 - x : 840 - x], NO_BOXES)
    np.testing.assert_allclose(found, [x, y], atol=2.5)


def test_a_cut_a_flash_or_a_large_object_is_no_shift():
    def truck(left):
        image = np.full((360, 640, 3), 128, np.uint8)
        image[50:300, left : left + 300] = landscape()[:250, :300]
        return image, np.array([[left, 50, left + 300, 300]])

    scene = landscape(), NO_BOXES
    cut, flash = (landscape(1), NO_BOXES), (landscape() // 2 + 100, NO_BOXES)
    for before, after in (scene, cut), (scene, flash), (truck(100), truck(130)):
        camera = CameraMotion()
        camera.shift(*before)
        assert not camera.shift(*after).any()


@needs_shared
def test_people_keep_their_ids_when_the_camera_jerks_over_real_frames():
    truth = mot_file.read_rows(SHARED / "data/MOT15/train/PETS09-S2L1/gt/gt.txt")
    video = read_frames(SHARED / "data/MOT15/videos/PETS09-S2L1.avi")
    pictured, blind = [], []
    for number, (_, image) in zip(range(1, 15), video, strict=False):
        x, y = 50 * (number // 3 % 3), 20 * (number // 4 % 2)
        corners = mot_file.corners(mot_file.in_frame(truth, number))[:2] - [x, y, x, y]
        columns = corners, np.ones(2), np.zeros(2, int)
        pictured.append(Frame(*columns, image=image[y : y + 500, x : x + 640], frame_rate=7))
        blind.append(Frame(*columns, frame_rate=7))
    assert ids(pictured) == [[1, 2]] * 14
    assert ids(blind) != [[1, 2]] * 14


def meeting(embed):
    """Two people walk up to each other, are hidden, and come back each on the side they left."""
    random = np.random.default_rng(0)
    looks = random.normal(size=(2, 16))
    for t in [*range(20), None, None, None, None, 19, 18, 17]:
        lefts = [] if t is None else [3 * t, 132 - 3 * t]
        seen = (looks + random.normal(0, 0.2, looks.shape))[: len(lefts)]
        yield frame(lefts, embeddings=embed(seen))


@pytest.mark.parametrize("scale, offset", [(1, 0), (1e-6, 0), (1e4, 0), (1, 30)])
def test_appearance_counts_whatever_its_scale_and_range(scale, offset):
    assert ids(meeting(lambda looks: scale * (looks + offset)))[-1] == [1, 2]
    assert ids(meeting(lambda looks: None))[-1] == [2, 1]


@pytest.mark.parametrize("noise", [0, 1])
def test_features_that_tell_nothing_do_no_harm(noise):
    random = np.random.default_rng(0)
    frames = [
        frame([4 * t, 300 - 2 * t, 316 - 2 * t], embeddings=noise * random.normal(size=(3, 4)))
        for t in range(40)
    ]
    assert ids(frames) == [[1, 2, 3]] * 40


def displaced(places, shifts, version):
    """Frames of objects at `places` [T, N], said to have moved by `shifts` [T, N]."""
    for lefts, forwards in zip(places, shifts, strict=True):
        forwards = np.stack([forwards, 0 * forwards], 1)
        by_id = dict(enumerate(forwards, 1))
        yield frame(
            lefts, **{1: dict(displacements=-forwards), 2: dict(track_displacements=by_id)}[version]
        )


@pytest.mark.parametrize("version", [1, 2])
def test_good_displacements_follow_erratic_motion(version):
    steps = np.random.default_rng(0).uniform(-60, 60, (40, 1))
    frames = list(displaced(steps.cumsum(0), steps, version))
    assert ids(frames) == [[1]] * 40
    assert ids(frames, with_displacement=False) != [[1]] * 40


@pytest.mark.parametrize("version", [1, 2])
def test_poor_displacements_are_learned_to_be_poor(version):
    places = 4.0 * np.arange(60)[:, None] + [0, 20] + np.random.default_rng(0).normal(0, 1, (60, 2))
    shifts = np.full_like(places, 60)  # wrong, but they confuse nobody
    swapped = places[1:, ::-1] - places[:-1] if version == 2 else places[1:] - places[:-1, ::-1]
    shifts[30:] = swapped[29:]  # now each leads exactly to the other object
    assert ids(displaced(places, shifts, version)) == [[1, 2]] * 60


def test_box_features_are_taken_inside_the_box():
    y, x = torch.meshgrid(torch.arange(4.0, 160, 8), torch.arange(4.0, 240, 8), indexing="ij")
    metainfo = dict(scale_factor=(2, 0.5), img_shape=(100, 200), batch_input_shape=(160, 240))
    corners = np.array([[20.0, 40, 60, 200]])
    found = box_features(torch.stack([x, y])[None], DetDataSample(metainfo=metainfo), corners)
    expected = [[80, 20 + 80 * (stripe + 0.5) / NUM_STRIPES] for stripe in range(NUM_STRIPES)]
    np.testing.assert_allclose(found.reshape(-1, 2), expected, rtol=1e-6)


@pytest.mark.parametrize("name", ["detr_r50", "dab_deformable_detr_r50", "dab_dinov2_finetune"])
def test_a_detector_gives_features_and_the_same_boxes(checkpoints, name):
    image = landscape()[:96, :128]
    tracker = dab_mm.Tracker(checkpoints(name), score_thr=0)
    for _ in range(2):
        found = tracker.update(image).frame
    expected = dab_mm.Detector(checkpoints(name))(image)
    np.testing.assert_array_equal(found.corners, expected.boxes)
    assert len(np.unique(found.embeddings, axis=0)) == len(np.unique(found.corners, axis=0)) > 1
    assert not tracker.model.backbone._forward_hooks


def test_a_detector_that_finds_nothing(checkpoints):
    assert not len(dab_mm.Tracker(checkpoints("detr_r50"), score_thr=1).update(landscape()))


def test_a_users_settings_override_the_checkpoints(checkpoints):
    settings = dict(score_thr=0.3, birth_thr=0.7, sleep_frames=5, confirm_frames=None)
    found = dab_mm.Tracker(checkpoints("transcenter_demo"), **settings).model.tracker.settings
    assert (found.score_thr, found.low_score_thr, found.birth_thr) == (0.3, 0.3, 0.7)
    assert (found.sleep_frames, found.confirm_frames) == (5, 1)  # the second is the checkpoint's


@pytest.mark.parametrize(
    "name, value",
    [
        *(("match_thr", 1.5), ("birth_thr", float("nan")), ("wake_thr", "0.2")),
        *(("sleep_frames", 2.5), ("confirm_frames", 0), ("with_motion", "no")),
        *(("association", "v3"), ("sleep", 3)),
    ],
)
def test_a_bad_setting_is_named_before_the_model_loads(name, value):
    with pytest.raises(dab_mm.InputError, match=f"the tracker.* {name}"):
        dab_mm.Tracker("no such file", **{name: value})
