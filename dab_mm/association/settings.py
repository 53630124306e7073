"""The tracker's settings. The command line reads them, so this module imports nothing slow."""

from dataclasses import Field, dataclass, field, fields, replace
from numbers import Integral, Real
from typing import Any

from dab_mm.errors import InputError


def _setting(default: Any, help: str, **limits: Any) -> Any:
    return field(default=default, metadata=dict(help=help, **limits))


@dataclass(frozen=True)
class TrackerSettings:
    """A track is "active" if it was matched in the last frame, and "lost" if it was not.

    Each field's metadata has its `help`. A float is from 0 to 1, an int is at least its `minimum`,
    and a str is one of its `choices`.
    """

    score_thr: float = _setting(0.5, "the score that continues a track or recovers a lost one")
    birth_thr: float = _setting(0.6, "the score that starts a track")
    low_score_thr: float = _setting(0.1, "the lowest score that continues an active track")
    mean_score_thr: float = _setting(
        0.85, "the mean score that a track needs if the detector's best scores are nearly 1"
    )
    match_thr: float = _setting(0.2, "the overlap that continues an active track")
    wake_thr: float = _setting(0.2, "the overlap that recovers a lost track")
    sleep_frames: int = _setting(60, "keep a lost track for so many frames", minimum=0)
    confirm_frames: int = _setting(3, "report a new track from this frame of it on", minimum=1)
    duplicate_iou: float = _setting(0.7, "boxes that overlap by more than this show one object")
    with_low_scores: bool = _setting(True, "continue active tracks with low scores too")
    with_motion: bool = _setting(True, "expect tracks to keep moving, and to follow the camera")
    with_appearance: bool = _setting(True, "prefer the track whose features are like the box's")
    with_displacement: bool = _setting(True, "use the displacements that TransCenter predicts")
    plain_iou: bool = _setting(False, "measure overlap as plain IoU")
    public: bool = _setting(False, "start and recover tracks only at public detections")
    association: str = _setting(
        "default",
        "ours, or that of TransCenter v2's authors for either benchmark",
        choices=("default", "v2_mot17", "v2_mot20"),
    )

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = getattr(self, setting.name)
            if expected := _unmet_requirement(setting, value):
                raise InputError(f"the tracker's {setting.name} must be {expected}, not {value!r}")

    @property
    def lowest_score(self) -> float:
        """A detection of a lower score is of no use."""
        return min(self.score_thr, self.low_score_thr) if self.with_low_scores else self.score_thr

    @property
    def is_authors(self) -> bool:
        """v1's association is plain IoU without motion or appearance, as its configs say it."""
        is_v1 = self.plain_iou and not (self.with_motion or self.with_appearance)
        return is_v1 or self.association != "default"

    @classmethod
    def for_detector(cls, score_thr: float | None) -> "TrackerSettings":
        """For a detector whose boxes can be trusted from this score on, if that is known."""
        if score_thr is None:
            return cls()
        low_score_thr = min(cls.low_score_thr, score_thr / 2)
        return cls().overridden(score_thr=score_thr, low_score_thr=low_score_thr)

    def overridden(self, **settings: Any) -> "TrackerSettings":
        """With a user's `settings`, of which None means "not given".

        `score_thr` here means "track only boxes of this score", so it is also the default of the
        other score thresholds.
        """
        names = [setting.name for setting in fields(self)]
        if unknown := settings.keys() - names:
            raise InputError(f"the tracker has no setting {min(unknown)}, only {', '.join(names)}")
        given = {name: value for name, value in settings.items() if value is not None}
        if "score_thr" in given:
            others = "birth_thr", "low_score_thr", "mean_score_thr"
            given = dict.fromkeys(others, given["score_thr"]) | given
        return replace(self, **given)


def _unmet_requirement(setting: Field, value: Any) -> str | None:
    if setting.type is bool:
        return None if value in (True, False) else "true or false"
    if setting.type is str:
        choices = setting.metadata["choices"]
        return None if value in choices else f"one of {', '.join(choices)}"
    if setting.type is int:
        minimum = setting.metadata["minimum"]
        is_valid = isinstance(value, Integral) and int(value) >= minimum
        return None if is_valid else f"a whole number of at least {minimum}"
    return None if isinstance(value, Real) and 0 <= float(value) <= 1 else "between 0 and 1"
