"""Tune PPO with Optuna, which ends a trial early if it is doing worse than most.

    pip install optuna
    python examples/optuna_search.py [--trials 20] [key=value ...]

Each trial is an ordinary run, in runs/optuna/. Options that are floats need no new compilation.
"""

import argparse
from statistics import fmean
from typing import Any

import optuna

import scanrl


def objective(trial: optuna.Trial, config: str, overrides: list[str]) -> float:
    chosen = {
        "train.lr": trial.suggest_float("lr", 1e-5, 1e-2, log=True),
        "policy.entropy_coeff": trial.suggest_float("entropy_coeff", 1e-4, 1e-1, log=True),
        "log": {"log_dir": "runs/optuna", "backend": "none", "level": "WARNING"},
        "verbose": False,
    }
    scores = []

    def report(rows: list[dict[str, Any]]) -> None:
        """Called at each logging point, with a row for each seed."""
        if "eval_return" not in rows[0]:  # only some points are evaluated
            return
        returns = [row["eval_return"] for row in rows]
        if None in returns:  # a seed has diverged
            raise optuna.TrialPruned
        scores.append(fmean(returns))
        trial.report(scores[-1], rows[0]["step"])
        if trial.should_prune():
            raise optuna.TrialPruned  # scanrl saves the run, and lets this pass

    run = scanrl.train(config, [chosen, *overrides], callback=report)
    trial.set_user_attr("run", str(run))
    return scores[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="set for every trial")
    parser.add_argument("--config", default="ppo/cartpole")
    parser.add_argument("--trials", type=int, default=20)
    args = parser.parse_intermixed_args()
    study = optuna.create_study(
        direction="maximize",
        sampler=optuna.samplers.TPESampler(seed=0),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=2),
    )
    study.optimize(lambda trial: objective(trial, args.config, args.overrides), args.trials)
    pruned = sum(trial.state == optuna.trial.TrialState.PRUNED for trial in study.trials)
    print(f"{pruned} of {len(study.trials)} trials were pruned.")
    print(f"Best: {study.best_params}, with a return of {study.best_value:.1f}")
    print(study.best_trial.user_attrs["run"])


if __name__ == "__main__":
    main()
