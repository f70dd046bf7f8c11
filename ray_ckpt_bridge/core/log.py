"""The package's logger, visible in the driver's output with no set-up."""

import logging
import sys

logger = logging.getLogger("ray_ckpt_bridge")


class _Console(logging.Handler):
    """Writes to stderr unless the application's own logging already reaches a console."""

    def emit(self, record: logging.LogRecord) -> None:
        for handler in logging.root.handlers:
            if getattr(handler, "stream", None) in (sys.stderr, sys.stdout) and record.levelno >= handler.level:
                return
        sys.stderr.write(f"{record.getMessage()}\n")
        sys.stderr.flush()


def _label(record: logging.LogRecord) -> bool:
    """In the message itself, as Ray's handler in a worker prints neither the logger's name nor the level."""
    level = "" if record.levelno == logging.INFO else f"{record.levelname}: "
    record.msg = f"[ray-ckpt] {level}{record.msg}"
    return True


logger.addFilter(_label)
logger.addHandler(_Console())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
