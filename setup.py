"""Metadata is in pyproject.toml. This file only puts configs/ into the wheel."""

from setuptools import find_namespace_packages, find_packages, setup

configs = [f"dab_mm.configs.{name}" for name in find_namespace_packages("configs", ["*cache__"])]

setup(
    packages=[*find_packages(include=["dab_mm*"]), "dab_mm.configs", *configs],
    package_dir={"dab_mm.configs": "configs"},
)
