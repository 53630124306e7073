"""MMDetection's inference functions only log weights that don't fit, and go on with random ones.

For our models, we make that an error. Other models load as before.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

from dab_mm.errors import InputError


def refuse_weights_that_do_not_fit() -> None:
    """In `init_detector`, `init_track_model` and `DetInferencer`."""
    from mmdet.apis import det_inferencer, inference

    inference.load_checkpoint = _checked(inference.load_checkpoint)
    det_inferencer._load_checkpoint_to_model = _checked(det_inferencer._load_checkpoint_to_model)


def _checked(load: Callable[..., dict]) -> Callable[..., dict]:
    from dab_mm.weights import misfits, shapes_of

    @wraps(load)
    def load_and_check(model: Any, *args: Any, **kwargs: Any) -> dict:
        checkpoint = load(model, *args, **kwargs)
        if _is_ours(model) or _is_ours(getattr(model, "detector", None)):
            stored = checkpoint.get("state_dict", checkpoint)
            weights = {name.removeprefix("module."): tensor for name, tensor in stored.items()}
            if faults := misfits(model, shapes_of(weights)):
                raise InputError(f"the loaded weights don't fit the model: {'; '.join(faults)}")
        return checkpoint

    return load_and_check


def _is_ours(model: object) -> bool:
    return any(base.__module__.startswith("dab_mm.") for base in type(model).__mro__)
