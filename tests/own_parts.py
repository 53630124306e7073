"""For tests that import a user's module, whose parts would stay registered."""

import sys

import pytest
from mmdet.registry import MODELS


def forget_parts(folder):
    """As if a new process had started, which has imported nothing from `folder`."""
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(folder)):
            del sys.modules[name]
            for key, part in list(MODELS.module_dict.items()):
                if part.__module__ == name:
                    del MODELS.module_dict[key]
    sys.path[:] = [entry for entry in sys.path if not entry.startswith(str(folder))]


@pytest.fixture
def forgetting_parts(tmp_path_factory):
    yield
    forget_parts(tmp_path_factory.getbasetemp())
