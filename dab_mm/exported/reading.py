"""Opening an exported file, and refusing any other."""

from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from dab_mm.errors import InputError, no_size_to_change, some_of
from dab_mm.exported.description import METADATA_ERRORS, Description, Preprocessing

INSTALL_HINT = "pip install onnx openvino"


@dataclass(frozen=True)
class Export:
    """A file that has been checked, so that a runtime can be given it."""

    path: Path
    description: Description
    input_names: set[str]

    @property
    def is_tracker(self) -> bool:
        return "previous_images" in self.input_names

    def preprocessing_at(self, short_side: int | None) -> Preprocessing:
        """The file's own, or that scaled to this short side."""
        preprocessing = self.description.preprocessing
        if not short_side:
            return preprocessing
        if not (trained_size := preprocessing.resizing.scale):
            raise no_size_to_change(self.path)
        return preprocessing.scaled_by(short_side / min(trained_size))


def is_export(checkpoint: str | Path) -> bool:
    return str(checkpoint).lower().endswith(".onnx")


def read_export(source: str | Path) -> Export:
    path = Path(source).expanduser()
    model = read_onnx(path)
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    inputs = {value.name for value in model.graph.input}
    if not ("preprocessing" in metadata and inputs >= {"images", "padding"}):
        raise InputError(f"{path}: was not written by dab-mm export, or has lost its metadata")
    try:
        description = Description.from_metadata(metadata)
    except METADATA_ERRORS as error:
        raise InputError(f"{path}: its metadata can't be used: {error}") from error
    if description.unsupported:
        raise InputError(
            f"{path}: its model needs {some_of(description.unsupported)}, which only PyTorch can "
            "run. Use the checkpoint that it was exported from"
        )
    num_logits = len(description.classes) + (description.activation == "softmax")
    if _num_logits(model) not in (0, num_logits):
        raise InputError(f"{path}: its metadata and its network differ in the number of classes")
    return Export(path, description, inputs)


def read_onnx(path: Path) -> Any:
    """The file's `onnx.ModelProto`. No other file is read on its behalf."""
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    if not find_spec("onnx"):
        raise InputError(f"{path}: running it needs more packages: {INSTALL_HINT}")
    import onnx
    from google.protobuf.message import DecodeError

    try:
        model = onnx.load_model_from_string(path.read_bytes())
    except DecodeError as error:
        raise InputError(f"{path}: is damaged, cut short, or not an ONNX file") from error
    if any(tensor.data_location or tensor.external_data for tensor in _tensors_in(model)):
        raise InputError(f"{path}: keeps weights in other files, which dab-mm export never does")
    return model


def _num_logits(model: Any) -> int:
    """Of each query. It is 0 where the file doesn't say, as TransCenter's doesn't."""
    shapes = {output.name: output.type.tensor_type.shape.dim for output in model.graph.output}
    return shapes["logits"][-1].dim_value if shapes.get("logits") else 0


def _tensors_in(message: Any) -> Iterator[Any]:
    """At any depth. ONNX's own search leaves out sparse tensors."""
    if message.DESCRIPTOR.name == "TensorProto":
        yield message
    elif message.DESCRIPTOR.name != "ValueInfoProto":  # most of the messages, and only shapes
        for field, value in message.ListFields():
            if field.message_type:
                for part in value if field.is_repeated else [value]:
                    yield from _tensors_in(part)
