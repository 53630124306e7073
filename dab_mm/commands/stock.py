"""``dab-mm stock``: MMDetection's own tools, in a process that has imported dab_mm."""

import copy
import re
import runpy
import sys
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory

from mmengine import Config

from dab_mm.compat.start_method import fork_on_linux
from dab_mm.config_files import CONFIG_DIR, building_from, read_config
from dab_mm.data.config_parts import datasets_of, type_of
from dab_mm.data.inference_pipeline import has_files
from dab_mm.errors import InputError
from dab_mm.training.data_folder import classes_of, set_classes, use_data_folder

TOOLS = Path(str(files("mmdet")), ".mim", "tools")
_ABOUT_TRAINING = ("browse_dataset", "optimize_anchors", "train")


def list_tools() -> str:
    folders: dict[str, list[str]] = {}
    for path in _tools():
        folder = path.parent.relative_to(TOOLS).as_posix()
        folders.setdefault("" if folder == "." else f"{folder}/: ", []).append(path.stem)
    lines = [f"  {folder}{', '.join(names)}" for folder, names in folders.items()]
    wrapped = [textwrap.fill(line, 100, subsequent_indent=" " * 6) for line in lines]
    return "\n".join(["MMDetection's tools are:", *wrapped])


def run_tool(name: str, arguments: Sequence[str], data: Path | None = None) -> None:
    """Run the tool with `arguments`. Their config may be a bare name, and is pointed at `data`."""
    tool, arguments = _find_tool(name), list(arguments)
    position = next((index for index, word in enumerate(arguments) if _is_config(word)), None)
    if position is None:
        if data:
            raise InputError("--data needs a config: a .py file, or the name of one of ours")
        _run(tool, arguments)
        return

    cfg = read_config(arguments[position])
    if name == "browse_dataset" and "tracker" in cfg.get("model", {}):
        tool = _find_tool("mot/browse_dataset")
    if tool.stem == "test_tracking" and cfg.get("runner_type") == "dab_mm.Runner":
        arguments = _with_detector_as_checkpoint(arguments)
    with _file_for(tool, cfg, data) as arguments[position], building_from(cfg):
        _run(tool, arguments)


def _tools() -> list[Path]:
    """Those nearer the top come first."""
    if not TOOLS.is_dir():
        raise InputError(f"{TOOLS}: this installation of MMDetection came without its tools")
    return sorted(TOOLS.rglob("*.py"), key=lambda path: (len(path.parts), path))


def _find_tool(name: str) -> Path:
    """`name` is the end of the tool's path, with or without its suffix."""
    ending = f"/{name.removesuffix('.py')}.py"
    if tool := next((path for path in _tools() if path.as_posix().endswith(ending)), None):
        return tool
    raise InputError(f"{name}: no such tool. {list_tools()}")


def _is_config(word: str) -> bool:
    return word.endswith(".py") or word in _config_names()


def _config_names() -> list[str]:
    paths = CONFIG_DIR.rglob("*.py")
    return [path.relative_to(CONFIG_DIR).with_suffix("").as_posix() for path in paths]


def _with_detector_as_checkpoint(arguments: list[str]) -> list[str]:
    """Our runner scores only weights that it has loaded itself, and takes a detector's too."""
    if any(word.startswith(("--checkpoint", "--reid")) for word in arguments):
        return arguments
    return [re.sub(r"^--detector\b", "--checkpoint", word) for word in arguments]


@contextmanager
def _file_for(tool: Path, cfg: Config, data: Path | None) -> Iterator[str]:
    """The config's own file, or if it has to be changed, a copy of the same name."""
    as_read = cfg.to_dict()
    if data:
        _use_data(cfg, data, to_train=tool.stem in _ABOUT_TRAINING)
    if tool.stem == "analyze_results":
        _unpack_cached_steps(cfg)
    if cfg.to_dict() == as_read:
        yield cfg.filename
        return
    with TemporaryDirectory() as folder:
        cfg.dump(changed := str(Path(folder, Path(cfg.filename).name)))
        yield changed


def _use_data(cfg: Config, data: Path, to_train: bool) -> None:
    """The splits are those of ``dab-mm train``, or else those of ``dab-mm test``."""
    pointed = cfg if to_train else copy.deepcopy(cfg)  # other tools read the training pipeline too
    use_data_folder(pointed, data, to_train=to_train)
    if not any(map(has_files, datasets_of(pointed, "train" if to_train else "test"))):
        raise InputError(f"{data}: has no split to {'train' if to_train else 'test'} on")
    cfg.test_dataloader, cfg.test_evaluator = pointed.test_dataloader, pointed.test_evaluator
    if classes := classes_of(pointed, "train", None) or classes_of(pointed, "test", None):
        set_classes(cfg, classes)


def _unpack_cached_steps(cfg: Config) -> None:
    """The tool looks for the loading steps at the top of the training pipeline."""
    for dataset in datasets_of(cfg, "train"):
        dataset.pipeline = [
            inner
            for step in dataset.pipeline
            for inner in (step.transforms if type_of(step) == "dab_mm.Cached" else [step])
        ]


def _run(tool: Path, arguments: list[str]) -> None:
    fork_on_linux()
    own_arguments, sys.argv = sys.argv, [str(tool), *arguments]
    try:
        runpy.run_path(str(tool), run_name="__main__")
    except ModuleNotFoundError as error:
        raise InputError(f"{tool.stem} needs {error.name}, which is not installed") from error
    finally:
        sys.argv = own_arguments
