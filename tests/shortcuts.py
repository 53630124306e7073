"""Two chores of mmengine's that take most of the time of a small run, and that no test needs."""

from types import SimpleNamespace


def skip_chores(patch):
    """Don't lay out a config's text, and don't collect garbage for each data set.

    A collection searches all that the process has imported, at a second for a million objects.
    """
    patch.setattr("mmengine.config.config.FormatCode", lambda text, **style: (text, False))
    patch.setattr("mmengine.dataset.base_dataset.gc", SimpleNamespace(collect=lambda: None))
