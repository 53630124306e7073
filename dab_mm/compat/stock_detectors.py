"""MMDetection's DETRs build their transformers from fixed classes, and each calls its head in a way
of its own. A part of ours that doesn't fit would fail over some keyword, or be misused in silence.
"""

import inspect
import sys
from collections.abc import Iterator, Mapping
from functools import partial, wraps
from typing import Any

from dab_mm.compat.on_import import when_imported
from dab_mm.errors import InputError

_BASES = {"base_detr": "DetectionTransformer", "single_stage": "SingleStageDetector"}
_FIXED_PARTS = ("encoder", "decoder", "positional_encoding")
# The detectors that we have too, and our head that fits into MMDetection's form of each.
_HEADS = {
    "DETR": "dab_mm.DETRHead",
    "ConditionalDETR": "dab_mm.ConditionalDETRHead",
    "DABDETR": "dab_mm.DABDETRHead",
    "DeformableDETR": None,
    "DINO": None,
}


def refuse_parts_that_do_not_fit() -> None:
    """Have MMDetection's own detectors say so. A config without such a part builds as before."""
    for file, base in _BASES.items():
        module = f"mmdet.models.detectors.{file}"
        when_imported(module, partial(_check_in_constructor, module, base))


def _check_in_constructor(module: str, base: str) -> None:
    detector = getattr(sys.modules[module], base)
    construct = detector.__init__

    @wraps(construct)
    def check_and_construct(self: Any, *args: Any, **kwargs: Any) -> None:
        if type(self).__module__.startswith("mmdet."):  # a user's subclass may take any part
            parts = inspect.signature(construct).bind(self, *args, **kwargs).arguments
            _require_fit(type(self).__name__, parts)
        construct(self, *args, **kwargs)

    detector.__init__ = check_and_construct


def _require_fit(detector: str, parts: Mapping[str, Any]) -> None:
    fitting_head = _HEADS.get(detector)
    head = (parts.get("bbox_head") or {}).get("type")
    if _is_ours(head) and head != fitting_head:
        fitting = f"only {fitting_head}" if fitting_head else "none"
        raise _misfit(head, detector, f"which takes {fitting} of our heads")
    for name in _FIXED_PARTS:
        if part := next(_our_types_in(parts.get(name)), None):
            raise _misfit(part, detector, f"whose {name} is made of fixed classes")


def _misfit(part: object, detector: str, cause: str) -> InputError:
    ours = f'. To swap parts, set model.type="dab_mm.{detector}"' if detector in _HEADS else ""
    return InputError(f"{part} doesn't fit into MMDetection's {detector}, {cause}{ours}")


def _our_types_in(config: Any) -> Iterator[str]:
    if isinstance(config, Mapping):
        if _is_ours(config.get("type")):
            yield config["type"]
        for value in config.values():
            yield from _our_types_in(value)


def _is_ours(name: Any) -> bool:
    return isinstance(name, str) and name.startswith("dab_mm.")
