"""TensorBoard, wandb and swanlab behind one interface. None of them can stop a run."""

import contextlib
import json
import logging
import math
import os
import re
import signal
import sys
import textwrap
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, Protocol

import yaml

from scanrl._config.schema import LogConfig
from scanrl._core.errors import InputError, import_extra

# What each library is told for a `log.mode`. Any other mode keeps it on this machine.
WANDB_ONLINE = {"online": "online", "shared": "shared"}
SWANLAB_ONLINE = {"cloud": "online"}


class Start(NamedTuple):
    log: LogConfig
    run_dir: Path
    config: dict[str, Any]
    run_id: str
    resume_step: int | None


class Backend(Protocol):
    def write(self, scalars: dict[str, float], step: int) -> None: ...
    def flush(self) -> None: ...
    def close(self) -> None: ...


class TensorBoard:
    """One event file, written in the caller's thread so that a failure is seen at once."""

    def __init__(self, start: Start) -> None:
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import SessionLog
        from tensorboardX.summary import text

        folder = start.run_dir / "tensorboard"
        folder.mkdir(parents=True, exist_ok=True)
        # The number keeps a quick resume from overwriting the file of the same second.
        self.file = EventsWriter(str(folder / "events"), f".{len(os.listdir(folder)):04}")
        # TensorBoard forgets what it has read from a START's step on, except at the first START.
        first = 0 if start.resume_step is None else start.resume_step + 1
        self._event(first, session_log=SessionLog(status=SessionLog.START))
        config = yaml.safe_dump(start.config, sort_keys=False)
        self._event(first, summary=text("config", textwrap.indent(config, "    ")))  # a code block

    def _event(self, step: int, **content: Any) -> None:
        from tensorboardX.proto.event_pb2 import Event

        self.file.write_event(Event(wall_time=time.time(), step=step, **content))

    def write(self, scalars: dict[str, float], step: int) -> None:
        values = [{"tag": tag, "simple_value": value} for tag, value in scalars.items()]
        self._event(step, summary={"value": values})

    def flush(self) -> None:
        self.file.flush()

    def close(self) -> None:
        self.file.close()


class Wandb:
    def __init__(self, start: Start) -> None:
        mode = WANDB_ONLINE.get(start.log.mode or "", "offline")
        offline = mode == "offline"
        folder = str(start.run_dir / "wandb")
        variables = {f"WANDB_{kind}_DIR": folder for kind in ("CACHE", "DATA")}
        with _environment("WANDB_", offline, WANDB_ERROR_REPORTING="false", **variables):
            wandb = import_extra("wandb", "wandb")
            self.run = wandb.init(
                dir=start.run_dir,
                project=start.log.project,
                name=start.run_dir.name,
                id=start.run_id,
                resume="allow" if mode == "online" else None,
                config=start.config,
                mode=mode,
                reinit="create_new",  # leaves alone a run that the caller has open
                settings=wandb.Settings(
                    console="off",
                    silent=offline,
                    # Its look at the hardware can ask a cloud's metadata service.
                    x_disable_stats=offline,
                    x_disable_machine_info=offline,
                ),
            )
        # wandb's own step can neither go back after a resume nor be set in shared mode.
        self.run.define_metric("*", step_metric="step")

    def write(self, scalars: dict[str, float], step: int) -> None:
        self.run.log(scalars | {"step": step})

    def flush(self) -> None:
        """wandb's own process writes as it goes."""

    def close(self) -> None:
        self.run.finish()


class Swanlab:
    def __init__(self, start: Start) -> None:
        mode = SWANLAB_ONLINE.get(start.log.mode or "", "local")
        settings: dict[str, Any] = {"terminal": {"proxy_type": "none"}, "interactive": False}
        if mode == "local":
            settings["integration"] = {"webhook": {"url": ""}}  # it is called in any mode
            settings["probe"] = {"hardware": False, "monitor": False, "requirements": False}
        with _environment("SWANLAB_", mode == "local"), _own_interrupts():
            swanlab = import_extra("swanlab", "swanlab")
            self.run = swanlab.init(
                log_dir=str(start.run_dir / "swanlab"),
                project=start.log.project,
                name=start.run_dir.name,
                id=start.run_id,
                resume="allow",
                config=start.config,
                mode=mode,
                settings=swanlab.Settings(**settings),
            )

    def write(self, scalars: dict[str, float], step: int) -> None:
        self.run.log(scalars, step=step)

    def flush(self) -> None:
        """swanlab's own thread writes as it goes."""

    def close(self) -> None:
        with _own_interrupts():
            self.run.finish()


BACKENDS: dict[str, Callable[[Start], Backend]] = {
    "tensorboard": TensorBoard,
    "wandb": Wandb,
    "swanlab": Swanlab,
}


def _chosen(log: LogConfig) -> list[str]:
    names = ["tensorboard"] if log.mode == "disabled" else BACKENDS
    return [name for name in names if name in log.backend]


def check_loggers(log: LogConfig) -> None:
    """Refuse a logger that could not start, before the run writes anything."""
    chosen = _chosen(log)
    if "wandb" in chosen:
        if not re.fullmatch(r"[^/\\#?%:]{1,128}", log.project):
            raise InputError("log.project: wandb takes 1 to 128 characters, and none of /\\#?%:")
        with _environment("WANDB_", False, WANDB_ERROR_REPORTING="false"):
            import_extra("wandb", "wandb")
    if "swanlab" in chosen:
        if not re.fullmatch(r"[\w.+-]{1,100}", log.project, re.ASCII):
            raise InputError("log.project: swanlab takes 1 to 100 letters, digits and _ - + .")
        import_extra("swanlab", "swanlab")
        if log.mode not in SWANLAB_ONLINE:
            import_extra("swanboard", "swanlab")


class Loggers:
    """The loggers of one run. One that fails is warned of once and dropped."""

    def __init__(
        self,
        log: LogConfig,
        run_dir: Path,
        config: dict[str, Any],
        run_id: str,
        num_members: int,
        resume_step: int | None,
    ) -> None:
        plain = json.loads(json.dumps(config, default=str))  # no tuples or paths
        start = Start(log, run_dir.absolute(), plain, run_id, resume_step)
        self._num_members = num_members
        self._open: dict[str, Backend] = {}
        for name in _chosen(log):
            with self._guard(name):
                self._open[name] = BACKENDS[name](start)

    def write(self, rows: list[dict[str, Any]]) -> None:
        """Log every member's row of one logging point."""
        if rows and self._open:
            scalars = _scalars(rows, self._num_members)
            self._each(lambda backend: backend.write(scalars, rows[0]["step"]))

    def flush(self) -> None:
        self._each(lambda backend: backend.flush())

    def close(self) -> None:
        for name in list(self._open):
            with self._guard(name):
                self._open.pop(name).close()

    def _each(self, call: Callable[[Backend], None]) -> None:
        for name, backend in list(self._open.items()):
            with self._guard(name):
                call(backend)

    @contextlib.contextmanager
    def _guard(self, name: str) -> Iterator[None]:
        with contextlib.redirect_stdout(sys.stderr):  # stdout is for results
            try:
                yield
            except Exception as error:
                logging.getLogger("scanrl").warning(
                    "The %s logger failed and is now off; metrics.jsonl is still written. %s: %s",
                    *(name, type(error).__name__, error),
                )
                with contextlib.suppress(Exception):
                    self._open.pop(name).close()


def _scalars(rows: list[dict[str, Any]], num_members: int) -> dict[str, float]:
    """`name` for one member; for several, `name/mean` and `name/member_3`."""
    by_name: dict[str, dict[int, float]] = defaultdict(dict)
    for row in rows:
        for name, value in row.items():
            if name not in ("member", "step") and value is not None and math.isfinite(value):
                by_name[name][row["member"]] = float(value)
    scalars, digits = {}, len(str(num_members - 1))
    for name, values in by_name.items():
        if num_members == 1 or name in ("epoch", "time"):
            scalars[name] = fmean(values.values())
        else:
            scalars[f"{name}/mean"] = fmean(values.values())
            scalars |= {f"{name}/member_{i:0{digits}}": value for i, value in values.items()}
    return scalars


@contextlib.contextmanager
def _environment(prefix: str, hide: bool, **variables: str) -> Iterator[None]:
    """Set some of a library's variables for a while, and with `hide` unset the rest."""
    before = {key: value for key, value in os.environ.items() if key.startswith(prefix)}
    for key in before if hide else ():
        del os.environ[key]
    os.environ.update(variables)
    try:
        yield
    finally:
        for key in variables:
            os.environ.pop(key, None)
        os.environ.update(before)


@contextlib.contextmanager
def _own_interrupts() -> Iterator[None]:
    """Undo a library's Ctrl-C handler: the runner must save before anything stops."""
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is not handler:
            signal.signal(signal.SIGINT, handler)
