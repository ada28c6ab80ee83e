"""The training loop: compiled chunks, with evaluation, logs and checkpoints between them."""

import functools
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from scanrl._config.experiment import Experiment
from scanrl._core.algorithm.contract import Metrics
from scanrl._core.env.env import OVERFLOWS, refuse_overflow, spaces_of
from scanrl._core.env.evaluation import LONG_EPISODE
from scanrl._core.errors import ScanrlError, log
from scanrl._core.options.settings import ENDLESS, MAX_INT32, with_options
from scanrl._core.training.member import RETURN, Evaluation, Stream, ranked_return
from scanrl._core.training.timetable import Timetable
from scanrl._runner import debug, hosts
from scanrl._runner.callback import GO_ON, STOP, Watcher
from scanrl._runner.checkpointer import Checkpointer
from scanrl._runner.executor import Executor
from scanrl._runner.guard import Guard
from scanrl._runner.policy.policy import Actor, Policy
from scanrl._runner.population import UNFINISHED, longest_round
from scanrl._runner.programs import Carry, Programs
from scanrl._runner.recorder import Columns, Recorder
from scanrl._runner.signals import Request
from scanrl._runner.store import records
from scanrl._runner.store.files import number

CHUNK_S = 1.0  # the aim for a chunk, and so for the wait after a signal
_PATIENCE_S = 3.0  # an evaluation that takes longer is saved before, in case it never ends


class _Row(NamedTuple):
    """A logging point that is written later, while the devices are busy with the next chunk."""

    epoch: int
    metrics: Metrics
    flags: jax.Array
    evaluation: Evaluation | None


class Runner:
    """Rows, evaluations and checkpoints fall on epochs that follow from the config alone."""

    def __init__(
        self,
        experiment: Experiment,
        executor: Executor,
        programs: Programs,
        recorder: Recorder,
        folder: Path,
        watcher: Watcher,
        guard: Guard,
    ) -> None:
        self._experiment, self._executor, self._programs = experiment, executor, programs
        self._recorder, self._summary = recorder, recorder.summary
        self._checkpointer = Checkpointer(folder, executor, recorder)
        self._timetable, self._size = Timetable(executor.cfg), executor.size
        self._round = experiment.pbt["workflow_steps_per_iter"] if experiment.pbt else 0
        self._watcher, self._guard = watcher, guard
        self._is_watched = bool(hosts.gather(watcher.is_watching).any())

        self._carry: Carry
        self._stop: Request
        self._epoch: int = self._summary["epoch"]
        self._chunk = 1  # epochs
        self._flags: jax.Array | None = None  # whether each agent is finite, after the last chunk
        self._unwritten: _Row | None = None

    def run(self, carry: Carry, stop: Request, save_first: bool) -> int:
        """Train to the end of the budget, or until the watcher has a verdict.

        Returns the signal that cut it short, or 0. `save_first` is for a start that `init` alone
        would not give again.
        """
        self._carry, self._stop = jax.block_until_ready(carry), stop
        self._guard.check()
        self._recorder.start_clock()
        try:
            if save_first:
                self._checkpointer.save_new(self._epoch, self._carry, self._guard.states)
            self._follow_schedule(max(self._epoch - 1, 0))
            if self._checkpointer.is_unevaluated:
                self._train(self._epoch, brief=True)
                self._end_step(saves=self._epoch == self._timetable.last)
            while self._epoch < self._timetable.last:
                votes = hosts.gather(stop.number, self._chunk)
                if (signal := int(votes[:, 0].max())) or self._watcher.verdict:
                    self._save()
                    return signal
                self._step(int(votes[:, 1].min()))
            self._recorder.stop_clock()
            if self._watcher.verdict == STOP:  # there was nothing left to stop
                self._watcher.verdict = GO_ON
            if self._watcher.verdict == GO_ON:
                self._rescore()
            return 0
        except _Stopped as stopped:
            return stopped.args[0]
        finally:
            self._recorder.stop_clock()
            self._checkpointer.wait()

    def _step(self, chunk: int) -> None:
        start, columns = self._epoch, None
        next_save = self._timetable.next_save(start)
        if self._round:
            columns = self._play_round()
        else:
            self._follow_schedule(start)
            next_row, next_keep = self._timetable.next_row(start), self._timetable.next_keep(start)
            stop = min(start + chunk, next_row, next_save, next_keep)
            self._train(stop, brief=10 * (stop - start) < chunk)
        self._end_step(self._epoch >= next_save, columns)

    def _end_step(self, saves: bool, columns: Columns | None = None) -> None:
        """The callback comes after the checkpoint, so that it can load this epoch's."""
        is_last = self._epoch == self._timetable.last
        if is_last or self._is_watched:
            columns = self._write_rows() or columns
        self._recorder.reached(self._epoch)
        has_diverged = all(member["status"] == "diverged" for member in self._summary["members"])
        if is_last:
            self._recorder.stop_clock()
        if saves and not has_diverged:
            self._save()
        if columns and self._is_watched:
            if saves:
                self._checkpointer.wait()
                hosts.together(self._recorder.write_summary)
            self._watcher.show(columns, self._live_policies())
            self._watcher.verdict = int(hosts.gather(self._watcher.verdict).max())
        if has_diverged:
            raise Diverged(
                f"training diverged: weights were no longer finite by step "
                f"{self._summary['steps']:,}. Any checkpoint from before that is kept. "
                "Try a lower train.lr; debug=true names the first NaN."
            )

    def _live_policies(self) -> Callable[[int], Policy]:
        """From a member's number to its policy, until training goes on."""
        arrays = self._carry.agent, self._carry.options
        if jax.process_count() > 1:  # all must take part, whichever of them comes to ask
            arrays = hosts.fetch(arrays)

        def policy_of(member: int) -> Policy:
            agents, options = jax.device_get(arrays)
            cfg = with_options(self._executor.cfg, {k: x[member] for k, x in options.items()})
            return Policy(self._actor, cfg, jax.tree.map(lambda x: jnp.array(x[member, 0]), agents))

        return policy_of

    @functools.cached_property
    def _actor(self) -> Actor:
        cfg, env = self._executor.cfg, self._executor.env
        return Actor(self._experiment, cfg, env, spaces_of(env))

    def _follow_schedule(self, epoch: int) -> None:
        """Give every member the values that `train.schedule` has for an epoch."""
        if (values := self._timetable.scheduled(epoch)) != self._recorder.scheduled:
            self._write_rows()
            self._carry = self._programs.with_values(self._carry, values)
            self._recorder.follow(values)

    def _train(self, stop: int, brief: bool) -> None:
        debugging, began = self._experiment.settings.debug, time.perf_counter()
        before = jax.tree.map(jnp.copy, self._carry) if debugging else self._carry
        start, ends_row = self._epoch, self._timetable.logs(stop)
        ((metrics, flags),) = self._guarded(self._programs.train, start, stop, ends_row)
        self._write_rows()  # those of the last chunk, while the devices are busy with this one
        self._epoch = stop
        if debugging:
            self._stop_at_nan(before, metrics, self._finite(flags), range(start, stop))
        elif not brief:  # after a brief chunk, queue the next without waiting: no device idles
            jax.block_until_ready(flags)
            pace = (time.perf_counter() - began) / (stop - start)
            self._chunk = max(1, min(int(CHUNK_S / pace), 2**30))
        self._flags = flags
        self._keep(start)
        if ends_row:
            is_due = self._timetable.evaluates(stop)
            evaluation = self._evaluate(Stream.EVALUATE, metrics) if is_due else None
            self._unwritten = _Row(stop, metrics, flags, evaluation)

    def _keep(self, start: int) -> None:
        """After training from `start`, and before any checkpoint, from which a resume goes on."""
        if self._epoch >= self._timetable.next_keep(start):
            self._checkpointer.keep(self._epoch, self._carry)

    def _guarded(
        self,
        program: Callable[..., Any],
        *args: Any,
        unlogged: Metrics | None = None,
        saves: bool = True,
    ) -> list[Any]:
        """Run a program on the carry. If an environment fails in it, save what was there before."""
        spare = self._guard.spare(self._carry) if saves else None
        self._carry, *results = program(self._carry, *args)
        try:
            self._guard.check((self._carry, results))
        except ScanrlError as error:
            self._write_rows()
            if spare is not None:
                self._carry, envs = spare
                self._save(unlogged, lambda: envs)
            steps = self._checkpointer.epoch * self._executor.cfg.steps_per_epoch
            kept = f"The run is saved at step {steps:,}: go on with --resume."
            raise ScanrlError(f"{error}\n{kept if steps else 'No step had been saved.'}") from None
        return results

    def _finite(self, flags: jax.Array) -> np.ndarray:
        return hosts.fetch(flags)[: self._size].all(axis=1)

    def _write_rows(self) -> Columns | None:
        row, self._unwritten = self._unwritten, None
        if row is None:
            return None

        def write() -> Columns:
            metrics, finite = hosts.fetch(row.metrics), self._finite(row.flags)
            scores = (row.evaluation.returns, row.evaluation.extras) if row.evaluation else ()
            return self._recorder.log(row.epoch, metrics, finite, *scores)

        jax.block_until_ready(self._flags)
        with self._recorder.timed("log_s"):
            return hosts.together(write)

    def _play_round(self) -> Columns:
        index, used = self._epoch // self._round, hosts.fetch(self._carry.options)
        debugging = self._experiment.settings.debug
        before = jax.tree.map(jnp.copy, self._carry) if debugging else self._carry
        (outcome,) = self._guarded(self._programs.round, index)
        (scores, parent, columns), metrics, options = hosts.fetch(
            (outcome, self._carry.metrics, self._carry.options)
        )
        if columns.pop(UNFINISHED, np.False_).any():
            raise ScanrlError(ENDLESS)
        start, self._epoch = self._epoch, self._epoch + self._round
        if debugging:
            self._stop_at_nan(
                before, self._carry.metrics, ~np.isnan(scores), range(start, self._epoch)
            )
        self._keep(start)
        by = self._programs.scored_by
        columns = columns or self._columns_after(parent, by == RETURN)
        given = metrics, scores, parent, used, options, columns, by
        with self._recorder.timed("log_s"):
            return hosts.together(partial(self._recorder.log_round, self._epoch, *given))

    def _columns_after(self, parent: np.ndarray, has_returns: bool) -> Columns:
        """For a round that played no episodes. The agent of a replaced member is gone by now."""
        settings = self._experiment.settings
        has_info = any(env.info for env in settings.env)
        is_last = self._epoch == self._timetable.last
        if not (settings.eval_env or (has_info if has_returns else is_last)):
            return {}
        with self._recorder.timed("eval_s"):
            given = None, Stream.RESCORE, self._epoch, longest_round(self._executor.env)
            _, outcome = self._guarded(self._programs.evaluate, *given, saves=False)
            returns, extras, playing = hosts.fetch(
                (outcome.returns, outcome.extras, outcome.playing)
            )
        if playing.any():
            raise ScanrlError(ENDLESS)
        columns, is_kept = extras | {RETURN: returns.mean(axis=-1)}, parent == np.arange(self._size)
        return {name: np.where(is_kept, x[: self._size, 0], np.nan) for name, x in columns.items()}

    def _stop_at_nan(
        self, before: Carry, metrics: Metrics, finite: np.ndarray, epochs: range
    ) -> None:
        if (count := metrics.get("nan_episodes")) is not None:
            finite = finite & (hosts.fetch(count.value)[: self._size].sum(axis=1) == 0)
        if not finite.all():
            raise debug.explain(self._executor, before, int(finite.argmin()), epochs)

    def _evaluate(self, stream: Stream, metrics: Metrics | None = None) -> Evaluation:
        """The outcome's arrays are [members, ...]. `metrics` are the waiting row's."""
        jax.block_until_ready(self._flags)  # so that training is not counted as evaluation
        began, plays, is_saved = time.perf_counter(), None, False
        stretch = until = 1000 if self._programs.time_limit > LONG_EPISODE else MAX_INT32
        while True:
            with self._recorder.timed("eval_s"):
                started = time.perf_counter()
                plays, outcome = self._guarded(
                    self._programs.evaluate, plays, stream, self._epoch, until, unlogged=metrics
                )
                outcome = jax.tree.map(lambda x: x[: self._size, 0], hosts.fetch(outcome))
            if not outcome.playing.any():
                break
            now = time.perf_counter()
            has_lasted = now - began > _PATIENCE_S and until > LONG_EPISODE
            votes = hosts.gather(self._stop.number, has_lasted, 2 * (now - started) < CHUNK_S)
            signal, is_slow, is_quick = votes[:, 0].max(), votes[:, 1].any(), votes[:, 2].all()
            if (signal or is_slow) and not is_saved:
                is_saved = True
                self._save(unlogged=metrics)
                log.info(
                    f"an evaluation has not ended after {until:,} steps, so the run is saved "
                    "first. A lower env.max_episode_steps would end it sooner."
                )
            if signal:
                raise _Stopped(int(signal))
            stretch *= 2 if is_quick else 1
            until = min(until + stretch, MAX_INT32)
        refuse_overflow(self._executor.env, outcome.extras.get(f"eval_{OVERFLOWS}", 0))
        self._recorder.count("eval_nan_episodes", outcome.nan_episodes)
        self._recorder.count("eval_stray_indices", outcome.stray_indices)
        return outcome

    def _rescore(self) -> None:
        """Score the winner on new episodes: those that chose it would flatter it."""
        best = self._summary["best"] = records.best_member(self._summary)
        if best is None or self._size == 1:
            return
        outcome = self._evaluate(Stream.RESCORE)
        fresh = [number(x) for x in ranked_return(self._executor.cfg, self._executor.env, outcome)]
        self._summary["best_eval_return"] = fresh[best]
        if self._round:  # every score so far was used for selection
            self._recorder.close_populations(fresh, outcome)

    def _save(self, unlogged: Metrics | None = None, envs: Callable[[], Any] | None = None) -> None:
        """With the metrics of a row that is still `unlogged`, a resume evaluates and logs first."""
        self._write_rows()
        all_diverged = self._flags is not None and not self._finite(self._flags).any()
        if not all_diverged:  # which would push out the last good checkpoint
            self._checkpointer.save(self._epoch, self._carry, envs or self._guard.states, unlogged)


class _Stopped(Exception):
    """The number of a signal that came during an evaluation."""


class Diverged(ScanrlError):
    """Every member's weights stopped being finite."""
