"""mmengine's runner, with less on the screen."""

import logging
import re
from typing import Any

from mmengine import runner
from mmengine.logging import MMLogger

_FOR_THE_FILE = re.compile(
    r"\s*-+\nSystem environment:|Config:\n|Hooks will be executed|paramwise_options --"
    r'|\S+ is skipped since its requires_grad=False|"(FileClient|HardDiskBackend)"'
)


class Runner(runner.Runner):
    """Hundreds of lines of settings go to the log file alone, unless `log_level` is DEBUG."""

    def build_logger(self, log_level: Any = "INFO", **settings: Any) -> MMLogger:
        logger = super().build_logger(log_level=log_level, **settings)
        for handler in logger.handlers:
            if handler.level > logging.DEBUG and not isinstance(handler, logging.FileHandler):
                handler.addFilter(lambda record: not _FOR_THE_FILE.match(record.getMessage()))
        return logger
