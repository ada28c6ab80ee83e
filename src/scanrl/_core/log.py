"""Messages to the user, on stderr."""

import logging
import sys

log = logging.getLogger("scanrl")


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno != logging.INFO else ""
        print(prefix + record.getMessage(), file=sys.stderr, flush=True)


def set_level(level: str) -> None:
    if not log.handlers:
        log.addHandler(_Stderr())
        log.propagate = False
    log.setLevel(level)
