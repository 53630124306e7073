"""Finding and reading config files."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mmengine import Config

from dab_mm.errors import InputError
from dab_mm.own_parts import IMPORT_HINT

_PACKAGE = Path(__file__).parent
# Inside the package in a wheel, beside it in a checkout.
CONFIG_DIR = (
    _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
)


def names_a_config(model: str | Path) -> bool:
    """Rather than a checkpoint. A bare word that is no file is taken for a config's name."""
    path = Path(model)
    is_bare_word = path.stem == str(model) and not path.exists()
    is_ours = (CONFIG_DIR / f"{model}.py").is_file()
    return path.suffix in (".py", ".json", ".yaml", ".yml") or is_ours or is_bare_word


def read_config(config: str | Path) -> Config:
    """Read a config file, or one of ours by its bare name, such as ``dab_detr_r50``."""
    for path in (Path(config), CONFIG_DIR / f"{config}.py"):
        if path.is_file():
            try:
                return Config.fromfile(path)
            except Exception as error:  # it is a program, and can raise anything
                raise InputError(f"{path}: not a usable config: {error!r}") from error
    names = ", ".join(sorted(path.stem for path in CONFIG_DIR.glob("*.py")))
    raise InputError(f"{config}: no such config file. Those of dab-mm are {names}")


@contextmanager
def building_from(cfg: Config) -> Iterator[None]:
    """Blames the config for a type that no registry has, or a setting that a part doesn't take."""
    try:
        yield
    except (KeyError, TypeError) as error:
        if not any(sign in str(error) for sign in (" registry", "keyword argument")):
            raise
        source, cause = cfg.filename or "the config", str(error.args[0])
        if unknown := re.match(r"\S+ is not in the \S+ registry", cause):
            cause = f"{unknown[0]}. {IMPORT_HINT}"
        raise InputError(f"{source}: {cause}") from error
