"""Train the shipped configs on several seeds, and tabulate their final evaluation returns.

python -m benchmarks.scores [NAME ...]

Names that already have a result are skipped, so the command can be stopped and given again.
"""

import argparse
import statistics
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax

import scanrl
from benchmarks.measure import HERE, Results, print_table, train
from scanrl._evaluation import evaluate
from scanrl._tools.statistics import t_interval


class Entry(NamedTuple):
    config: str
    seeds: int  # from 0. Configs were tuned on seeds from 100.
    overrides: tuple[str, ...] = ()


def exploring(config: str, seeds: int, kind: str, steps: int) -> Entry:
    schedule = f"{{type: {kind}, final_epsilon: 0.05, epsilon_timesteps: {steps}}}"
    return Entry(config, seeds, (f"policy.exploration_config={schedule}",))


ENTRIES = {
    "ppo/cartpole": Entry("ppo/cartpole", 8),
    "ppo/pendulum": Entry("ppo/pendulum", 8),
    "dqn/cartpole": Entry("dqn/cartpole", 8),
    "sac/pendulum": Entry("sac/pendulum", 8),
    "ppo/inverted_pendulum": Entry("ppo/inverted_pendulum", 2),
    "sac/hopper": Entry("sac/hopper", 2),
    "dqn/breakout": Entry("dqn/breakout", 2),
    "ppo/2048": Entry("ppo/2048", 2),
    "dqn/2048": Entry("dqn/2048", 2),
    "ppo/cartpole, EpsilonGreedy": exploring("ppo/cartpole", 4, "EpsilonGreedy", 100_000),
    "ppo/cartpole, EpsilonSoft": exploring("ppo/cartpole", 4, "EpsilonSoft", 100_000),
    "ppo/2048, EpsilonGreedy": exploring("ppo/2048", 2, "EpsilonGreedy", 50_000),
    "ppo/2048, EpsilonSoft": exploring("ppo/2048", 2, "EpsilonSoft", 50_000),
}
_BASELINED = ("sac/hopper", "dqn/breakout", "ppo/2048")  # random play is measured beside these


def random_play(config: str) -> float:
    """The mean return of 1,000 episodes of uniformly random legal actions."""

    def act(cfg: Any, env: Any, agent: Any, obs: Any, mask: Any, memory: Any, key: Any) -> Any:
        count = len(obs)
        if not env.discrete:
            return jax.random.uniform(key, (count, env.num_actions), minval=-1), None
        noise = jax.random.uniform(key, (count, env.num_actions), minval=1, maxval=2)
        return (noise if mask is None else noise * mask).argmax(axis=1), None

    player, (cfg, env) = SimpleNamespace(act=act), scanrl.build(config)
    play = jax.jit(lambda key: evaluate(player, cfg, env, None, key, 1000, greedy=False))
    return float(play(jax.random.key(0)).returns.mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="default: all")
    parser.add_argument("--again", action="store_true", help="replace results that exist")
    parser.add_argument("--out", type=Path, default=HERE / "results" / "scores.json")
    args = parser.parse_args()
    if unknown := set(args.names) - ENTRIES.keys():
        parser.error(f"no entry {', '.join(unknown)}; choose from {'; '.join(ENTRIES)}")
    results, rows = Results(args.out), []
    for name in args.names or ENTRIES:
        config, seeds, overrides = ENTRIES[name]
        if args.again or name not in results.entries:
            result = train(config, f"num_seeds={seeds}", "train.eval_episodes=100", *overrides)
            kept = {"steps": result["steps"] // seeds, "returns": result["returns"]}
            results.put(
                name, kept | ({"random": random_play(config)} if name in _BASELINED else {})
            )
        steps, returns = results.entries[name]["steps"], results.entries[name]["returns"]
        spread = f" ± {t_interval(returns)[1]:.1f}" if len(returns) > 2 else ""
        mean, span = statistics.fmean(returns), f"{min(returns):.1f} to {max(returns):.1f}"
        random = "{random:.1f}".format(**results.entries[name]) if name in _BASELINED else ""
        rows.append([f"`{name}`", f"{steps:,}", len(returns), f"{mean:.1f}{spread}", span, random])
    print_table(["Config", "Steps", "Seeds", "Mean return", "Range", "Random play"], rows)


if __name__ == "__main__":
    main()
