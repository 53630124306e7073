"""Finding and reading config files."""

from pathlib import Path

from mmengine import Config

from dab_mm.errors import InputError

_PACKAGE = Path(__file__).parent
# Inside the package in a wheel, beside it in a checkout.
CONFIG_DIR = (
    _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
)


def read_config(config: str | Path) -> Config:
    """Read a config file, or one of ours by its bare name, such as ``dab_detr_r50``."""
    for path in (Path(config), CONFIG_DIR / f"{config}.py"):
        if path.is_file():
            return Config.fromfile(path)
    names = ", ".join(sorted(path.stem for path in CONFIG_DIR.glob("*.py")))
    raise InputError(f"{config}: no such config file. Those of dab-mm are {names}")
