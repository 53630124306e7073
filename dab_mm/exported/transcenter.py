"""An exported TransCenter, from the frames of a clip to their tracks."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dab_mm.association.clips import FrameCounter
from dab_mm.association.frames import Frame, TrackedBoxes
from dab_mm.association.online import OnlineTracker
from dab_mm.errors import InputError
from dab_mm.exported.description import Tracking
from dab_mm.exported.reading import Export
from dab_mm.exported.runtimes import Arrays, NetworkLoader, require_finite
from dab_mm.inference import centres
from dab_mm.inference.appearance import CENTRE, STRIPES, as_shares, embed_boxes, sample_map
from dab_mm.inference.placement import FramePlacement, letterbox

_REGRESSION = ("size", "subcell_offset", "box_offset")


class _Previous(NamedTuple):
    """What is kept of a frame for the next one."""

    images: np.ndarray  # [1, 3, H, W]
    ids: np.ndarray  # [N]
    corners: np.ndarray  # [N, 4], in the frame's pixels
    level: np.ndarray | None  # [D, h, w]: version 2's finest, if the file names it


class ExportedTransCenter:
    """A `FrameTracker` of any version. It takes the models' own steps, on the file's whole maps."""

    is_tracker = True
    is_on_cpu = True
    model = None

    def __init__(self, export: Export, load: NetworkLoader, short_side: int | None) -> None:
        description = export.description
        self.classes, self.score_thr = tuple(description.classes), description.score_thr
        self._tracking = tracking = description.tracking or Tracking()
        self.tracker = OnlineTracker(tracking.tracker)
        self._appearance = description.appearance
        self._is_v1 = "previous_heatmap" in export.input_names

        resizing = description.preprocessing.resizing
        if resizing.type != "Letterbox":
            raise InputError(f"{export.path}: has no Letterbox. Use the model's checkpoint")
        self.trained_size = resizing.scale
        self.training_image_size = description.training_image_size
        self._preprocessing = export.preprocessing_at(short_side)

        self._queries = queries = tracking.track_queries
        inner_tensors = filter(None, [self._appearance, queries and queries.level])
        given = {queries.features: (None, None, queries.depth)} if queries else {}
        self._network = load(extra_inputs=given, extra_outputs=list(inner_tensors))
        self._frame_counter = FrameCounter()

    def track(
        self, image: np.ndarray, frame_id: int, frame_rate: float
    ) -> tuple[TrackedBoxes, Frame]:
        images, padding, placement = self._prepare(image)
        if not self._frame_counter.advance(frame_id):  # a clip's first frame is paired with itself
            self._previous = _Previous(images, np.zeros(0, int), centres.NO_BOXES, None)
        previous_corners = placement.to_input(self._previous.corners)
        of_tracks = self._tracks_as_inputs(previous_corners, padding.shape[1:])
        inputs = dict(images=images, previous_images=self._previous.images, padding=padding)
        outputs = {name: batch[0] for name, batch in self._network(inputs | of_tracks).items()}

        frame = self._detect(outputs, placement, image, frame_rate)
        if not self._is_v1:
            moved_cells = of_tracks["previous_centres"][0] + outputs["displacement"]
            frame = self._with_tracks_moved(frame, moved_cells, placement)
        tracks = self.tracker.update(frame, frame_id)
        level = outputs[self._queries.level] if self._queries else None
        self._previous = _Previous(images, tracks.ids.copy(), tracks.boxes.copy(), level)
        return tracks, frame

    def _prepare(self, image: np.ndarray) -> tuple[np.ndarray, np.ndarray, FramePlacement]:
        """The inputs `images` and `padding`, and where the frame is in them."""
        boxed, placement = letterbox(image, self._preprocessing.resizing)
        images, padding = self._preprocessing.padded([self._preprocessing.normalised(boxed)])
        left, top, right, bottom = placement.box
        padding[:] = True
        padding[:, top:bottom, left:right] = False
        return images, padding, placement

    def _tracks_as_inputs(
        self, corners: np.ndarray, input_shape: centres.Shape
    ) -> dict[str, np.ndarray]:
        """What the network is told of the last tracks, at `corners` [N, 4] in its input."""
        map_shape = self._tracking.map_shape(input_shape)
        if self._is_v1:
            return dict(previous_heatmap=centres.heatmap_of(corners, map_shape)[None])
        if not len(corners):  # the file needs a track, whose result is ignored
            corners = np.zeros((1, 4), np.float32)
        cells = centres.query_cells(corners, input_shape)
        inputs = dict(previous_centres=cells[None])
        if self._queries:  # given their features, the network needn't encode that frame again
            level = self._previous.level
            if level is None:
                level = np.zeros((self._queries.depth, 1, 1), np.float32)
            points = centres.query_points(cells, np.array(map_shape[::-1], np.float32))
            inputs[self._queries.features] = sample_map(level, points).T[None].copy()
        return inputs

    def _with_tracks_moved(
        self, frame: Frame, moved_cells: np.ndarray, placement: FramePlacement
    ) -> Frame:
        """Version 2 says that the previous frame's tracks are now at `moved_cells` [N, 2]."""
        require_finite(moved_cells)
        ids, corners = self._previous.ids.tolist(), self._previous.corners
        shifts = centres.shifts_to(moved_cells[: len(ids)], corners, placement)
        by_id = dict(zip(ids, shifts, strict=True))
        return replace(
            frame, track_displacements=by_id, previous_centres=centres.centres_of(corners)
        )

    def _detect(
        self, outputs: Arrays, placement: FramePlacement, image: np.ndarray, frame_rate: float
    ) -> Frame:
        """The objects at the heatmap's peaks."""
        test_cfg, logits = self._tracking.test_cfg, outputs["heatmap_logits"]
        require_finite(logits)
        peaks = centres.find_peaks(logits, test_cfg["max_per_img"], test_cfg["score_thr"])
        (x, y), cells = peaks.cells.T, peaks.cells.astype(np.float32)
        regression = {name: outputs[name][:, y, x].T for name in _REGRESSION if name in outputs}
        in_input = np.hstack(centres.box_ends(cells, regression))
        require_finite(in_input)
        corners = placement.to_frame(in_input)

        embeddings = displacements = None
        if self._is_v1:
            previous_cells = cells + outputs["displacement"][:, y, x].T
            displacements = centres.shifts_to(previous_cells, corners, placement)
            if self._appearance:
                embeddings = outputs[self._appearance][:, y, x].T
        elif self._appearance:
            pattern = STRIPES if test_cfg["embeddings_from_backbone"] else CENTRE
            shares = as_shares(in_input, centres.in_pixels(logits.shape[1:]))
            embeddings = embed_boxes(outputs[self._appearance], shares, pattern)
        size = image.shape[0], image.shape[1]
        return Frame(
            corners=centres.clipped(corners, size) if test_cfg["clip_boxes"] else corners,
            scores=peaks.scores,
            labels=peaks.labels,
            embeddings=embeddings,
            displacements=displacements,
            heatmap=centres.frame_heatmap(logits, placement),
            image=image,
            size=size,
            frame_rate=frame_rate,
        )
