"""mmengine's `Runner.from_cfg` ignores `runner_type`, and a config may have a runner of its own."""

from mmengine.runner import Runner


def extend_runner(runner: Runner, extension: type[Runner]) -> None:
    """Give a runner that is already built the methods of `extension`, below any of its own."""
    if not isinstance(runner, extension):
        own = type(runner)
        runner.__class__ = extension if own is Runner else type(own.__name__, (own, extension), {})
