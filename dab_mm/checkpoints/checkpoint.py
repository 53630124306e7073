"""A checkpoint of any origin, in MMDetection's terms, and how it goes into a model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from dab_mm.errors import InputError
from dab_mm.weights import Weights, misfits, shapes_of

# Settings that change a model's outputs but no tensor's shape, with their defaults.
_SETTINGS_WITHOUT_SHAPE = {
    "with_box_refine": False,
    "backbone.dc5": False,
    "backbone.strides": [1, 2, 2, 2],
    "backbone.dilations": [1, 1, 1, 1],
    "backbone.style": "pytorch",
    "positional_encoding.temperature": 10000,
    "positional_encoding.offset": 0.0,
    "encoder.layer_cfg.self_attn_cfg.num_heads": 8,
    "encoder.layer_cfg.ffn_cfg.act_cfg.type": "ReLU",
    "decoder.layer_cfg.cross_attn_cfg.num_heads": 8,
    "decoder.layer_cfg.cross_attn_cfg.add_position": False,
    "decoder.iter_update": True,
    "bbox_head.act_cfg.type": "ReLU",
    "displacement_head.act_cfg.type": "ReLU",
    "data_preprocessor.mean": None,
    "data_preprocessor.std": None,
    "data_preprocessor.boxes_on_canvas": False,
}


@dataclass
class Checkpoint:
    source: str
    weights: Weights
    config: dict[str, Any] | None = None  # plain data, not yet checked
    classes: tuple[str, ...] | None = None
    contents: dict[str, Any] = field(default_factory=dict)  # a runner's file, whole
    why_no_config: str = "it stores no config"
    score_thr: float | None = None  # with the best F1 on the data that it was fine-tuned for
    training_image_size: tuple[int, int] | None = None  # the long and short side, before resizing

    def load_into(self, model: nn.Module, model_config: Mapping[str, Any] | None) -> list[str]:
        """Load the tensors that fit. Returns a sentence for each way in which the rest don't."""
        if hasattr(model, "detector") and not any(n.startswith("detector.") for n in self.weights):
            return self.load_into(
                model.get_submodule("detector"), (model_config or {}).get("detector")
            )
        wanted = model.state_dict()
        fitting = {
            name: tensor
            for name, tensor in self.weights.items()
            if name not in wanted or tensor.shape == wanted[name].shape
        }
        model.load_state_dict(fitting, strict=False)
        faults = misfits(model, shapes_of(self.weights))
        if not fitting.keys() & wanted.keys():
            raise misfit_error(self.source, faults)
        return self.other_version(model_config) or faults + self._other_settings(model_config)

    def other_version(self, model_config: Mapping[str, Any] | None) -> list[str]:
        """The one fault to name, if the file and the config are different TransCenters."""
        models = (self.config or {}).get("model"), model_config
        stored, built = (str(_setting(model, "type", "")).split(".")[-1] for model in models)
        if {stored, built} != {"TransCenter", "TransCenterV2"}:
            return []
        return [
            f"it holds a {stored}, and the config builds a {built}. Use the config that it was "
            "trained with, which its work folder has"
        ]

    def _other_settings(self, model_config: Mapping[str, Any] | None) -> list[str]:
        if not (self.config and model_config):
            return []
        faults = []
        for path, default in _SETTINGS_WITHOUT_SHAPE.items():
            if path.startswith("data_preprocessor") and "data_preprocessor" not in model_config:
                continue  # a tracker around the detector prepares its images
            trained = _setting(self.config["model"], path, default)
            built = _setting(model_config, path, default)
            if trained != built:
                faults.append(f"{path} is {trained} in the file and {built} in the config")
        return faults


def misfit_error(source: str, faults: list[str]) -> InputError:
    return InputError("\n- ".join([f"{source} doesn't fit the model:", *faults]))


def _setting(config: Any, path: str, default: Any) -> Any:
    for key in path.split("."):
        if not isinstance(config, Mapping) or key not in config:
            return default
        config = config[key]
    if path.endswith("temperature") and isinstance(config, list | tuple) and len(set(config)) == 1:
        return config[0]
    return list(config) if isinstance(config, tuple) else config
