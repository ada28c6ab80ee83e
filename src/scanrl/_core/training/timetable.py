"""The epochs at which a run logs, evaluates, saves, keeps its agents and follows `train.schedule`.

They follow from the config alone, so the runner and `make_train` log the same rows.
"""

import bisect

from scanrl._core.errors import log
from scanrl._core.options.settings import RunConfig, Schedule

_ROWS = 50  # logging points in a short run; a longer one has one every _ROW_STEPS
_ROW_STEPS = 65_536


def epochs_per_row(cfg: RunConfig) -> int:
    return max(1, min(cfg.epochs // _ROWS, _ROW_STEPS // cfg.steps_per_epoch))


class Timetable:
    """Each `epoch` here is a count of the epochs that have been trained."""

    def __init__(self, cfg: RunConfig) -> None:
        self.last = cfg.epochs
        self._row_interval = epochs_per_row(cfg)
        self._eval_interval, self._save_interval = cfg.train.eval_interval, cfg.train.save_interval
        self._keep_interval = cfg.train.keep_interval
        self._scheduled: dict[str, tuple[float, ...]] = {}
        self._changes: list[int] = []  # the epochs at which a stretch of the schedule begins
        if isinstance(schedule := cfg.train.schedule, Schedule):
            self._scheduled = schedule.options
            self._changes = [-(-step // cfg.steps_per_epoch) for step in schedule.until[:-1]]
            _warn_of_other_length(schedule, cfg)

    def next_row(self, epoch: int) -> int:
        """The first logging point after `epoch`."""
        stretch = bisect.bisect_right(self._changes, epoch)
        return min(
            self._next_multiple(epoch, self._row_interval),
            self._next_multiple(epoch, self._eval_interval),
            *self._changes[stretch : stretch + 1],
        )

    def next_save(self, epoch: int) -> int:
        return self._next_multiple(epoch, self._save_interval)

    def next_keep(self, epoch: int) -> int:
        """The first epoch after this one whose agents are kept. It may lie past the end."""
        interval = self._keep_interval or self.last + 1
        return (epoch // interval + 1) * interval

    def rows(self) -> list[int]:
        """Every logging point."""
        points = [self.next_row(0)]
        while points[-1] < self.last:
            points.append(self.next_row(points[-1]))
        return points

    def logs(self, epoch: int) -> bool:
        return self.next_row(epoch - 1) == epoch

    def evaluates(self, epoch: int) -> bool:
        return self._next_multiple(epoch - 1, self._eval_interval) == epoch

    def scheduled(self, epoch: int) -> dict[str, float]:
        """The values of `train.schedule` with which the next epoch trains."""
        stretch = bisect.bisect_right(self._changes, epoch)
        return {name: values[stretch] for name, values in self._scheduled.items()}

    def _next_multiple(self, epoch: int, interval: int) -> int:
        """The end counts as a multiple of every interval, and as the only one of 0."""
        return min((epoch // interval + 1) * interval, self.last) if interval else self.last


def _warn_of_other_length(schedule: Schedule, cfg: RunConfig) -> None:
    last, budget = schedule.until[-1], cfg.train.total_timesteps or 0
    if abs(budget - last) >= cfg.steps_per_epoch:
        effect = "Its last values hold to the end" if budget > last else "It is cut short"
        log.warning(
            f"train.schedule ends at step {last:,}, and this run at {budget:,}. {effect}, and "
            f"annealing follows this run. To replay it whole, set train.total_timesteps={last}."
        )
