"""From the name of a checkpoint to a file on this machine."""

import json
from hashlib import sha256
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

import torch.hub
from huggingface_hub import snapshot_download
from huggingface_hub.utils import tqdm
from mmengine.runner import checkpoint as model_zoos

from dab_mm.errors import InputError

SHARD_INDEX = ".index.json"
_WHOLE_FILES = ("model.safetensors", "pytorch_model.bin")
HUGGING_FACE_FILES = (*_WHOLE_FILES, *(name + SHARD_INDEX for name in _WHOLE_FILES))
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
_MODEL_ZOOS = {
    "torchvision": model_zoos.get_torchvision_models,
    "open-mmlab": model_zoos.get_external_models,
    "mmcls": model_zoos.get_mmcls_models,
}


class _Progress(tqdm):
    """Shown on a terminal, and only if there is something to wait for."""

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **{**settings, "disable": None, "delay": 1})


def locate(source: str) -> Path:
    """The weights file or the index of shards that `source` names, downloaded if need be."""
    scheme, is_remote, name = source.partition("://")
    if is_remote:
        try:
            path = _download(scheme, name)
        except (OSError, ValueError) as error:
            raise InputError(f"{source}: can't be fetched: {error}") from error
    else:
        path = Path(source).expanduser()
    if path.is_file():
        return path
    if not path.is_dir():
        like_a_hub_name = len(path.parts) == 2 and not (path.suffix or path.parent.exists())
        hint = f". A model on Hugging Face is hf://{source}" if like_a_hub_name else ""
        raise InputError(f"{source}: no such file or folder{hint}")
    for file in HUGGING_FACE_FILES:
        if (path / file).is_file():
            return path / file
    raise InputError(f"{source}: holds neither {' nor '.join(_WHOLE_FILES)}")


def read_settings(path: Path) -> dict[str, Any]:
    """One of the JSON files in a Hugging Face folder."""
    try:
        settings = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path.parent}: its {path.name} is not JSON: {error}") from error
    if not isinstance(settings, dict):
        raise InputError(f"{path.parent}: its {path.name} is not a JSON object")
    return settings


def _download(scheme: str, name: str) -> Path:
    if scheme == "hf":
        for file in map(Path, _WHOLE_FILES):
            weights = [file.name, file.name + SHARD_INDEX]
            files = ["config.json", *PROCESSOR_FILES, *weights, f"{file.stem}-*-of-*{file.suffix}"]
            folder = Path(snapshot_download(name, allow_patterns=files, tqdm_class=_Progress))
            if any((folder / found).is_file() for found in weights):
                break
        return folder
    if scheme in ("http", "https"):
        return _download_url(f"{scheme}://{name}")
    if scheme in _MODEL_ZOOS and (url := _MODEL_ZOOS[scheme]().get(name)):
        return _download_url(url)
    raise ValueError("no such model is known")


def _download_url(url: str) -> Path:
    # A folder for each address, because many files are called checkpoint.pth.
    folder = Path(torch.hub.get_dir(), "dab_mm", sha256(url.encode()).hexdigest()[:16])
    path = folder / Path(urlparse(url).path).name
    if not path.is_file():
        folder.mkdir(parents=True, exist_ok=True)
        torch.hub.download_url_to_file(url, str(path))
    return path
