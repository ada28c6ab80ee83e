"""What each memory scores, beside its speed; and what hindsight replay gains.

python -m benchmarks.memories [repeat_previous] [memory_chain] [hindsight]
"""

from pathlib import Path
from statistics import fmean

import gymnasium

import scanrl
from benchmarks import parts, timing
from benchmarks.measure import HERE, Result, Results, train, train_in
from benchmarks.parts import SEEDS, interval
from benchmarks.tables import show

# Each memory's workload in `benchmarks.speed` and `benchmarks.accelerator`.
_WORKLOADS = {"gru": "ppo-rnn", "mingru": "ppo-mingru", "transformer": "ppo-transformer"}
_EPISODES = 100
_SCORING = (f"num_seeds={SEEDS}", "train.eval_episodes=256", "log.backend=none")


def _in_popgym(run: Path) -> float:
    """The greedy policy's mean return in the library's own loop."""
    policy, total = scanrl.load_policy(run), 0.0
    env = gymnasium.make("popgym:popgym-RepeatPreviousHard-v0")
    for seed in range(_EPISODES):
        obs, memory, done = env.reset(seed=10_000 + seed)[0], None, False
        while not done:
            action, memory = policy.step(obs, memory=memory)
            obs, reward, terminated, truncated, _ = env.step(action)
            total, done = total + reward, terminated or truncated
    return total / _EPISODES


def repeat_previous(folder: Path) -> Result:
    def one(memory: str, seed: int) -> Result:
        run, words = folder / f"{memory}{seed}", [f"policy.model_cfg.memory={memory}"]
        words += ["~policy.model_cfg.memory_window"] * (memory != "transformer")
        result = train_in(run, "ppo_rnn/repeat_previous", *words, f"seed={seed}")
        return {"return": _in_popgym(run), "process_s": result["process_s"]}

    return {memory: [one(memory, seed) for seed in range(SEEDS)] for memory in _WORKLOADS}


def memory_chain(folder: Path) -> Result:
    def returns(config: str, *words: str) -> list[float]:
        return train(config, *words, *_SCORING)["returns"]

    found: Result = {
        name: {
            memory: returns(f"{name}/memory_chain", f"policy.model_cfg.memory={memory}")
            for memory in _WORKLOADS
        }
        for name in ("ppo_rnn", "r2d2")
    }
    return found | {"dqn": returns("dqn/cartpole", "env=gymnax/memory_chain")}


def hindsight(folder: Path) -> Result:
    """A step costs 1 until the goal is reached, so a return of minus the limit is a failure."""

    def successes(algorithm: str) -> list[float]:
        run, config = folder / Path(algorithm).stem, HERE.parent / "examples" / "her_dqn.yaml"
        train_in(run, config, f"policy.type={algorithm}", *_SCORING)
        members = parts.printed("eval", run, "--member", "all", "--episodes", 1000)
        return [member["info"]["success"]["mean"] for member in members]

    return {"dqn": successes("dqn"), "her": successes(str(HERE.parent / "examples" / "her_dqn.py"))}


def report(results: Results) -> None:
    speeds, counts = (Results(results.path.with_stem(x)).entries for x in ("speed", "accelerator"))
    cards, chain = results.entries["repeat_previous"], results.entries["memory_chain"]
    rows = [
        [
            f"`{memory}`",
            *(interval(chain[name][memory], 2) for name in ("ppo_rnn", "r2d2")),
            interval([seed["return"] for seed in cards[memory]], 2),
            f"{fmean(timing.rate(x['parts']) for x in speeds[workload]['runs']['scanrl']):,.0f}",
            f"{counts[workload]['scanrl']['launches']:,.0f}",
        ]
        for memory, workload in _WORKLOADS.items()
    ]
    header = ["Memory", "MemoryChain, PPO", "MemoryChain, R2D2", "RepeatPreviousHard, PPO"]
    show("memories", results.path, [*header, "Steps/s", "Launches on an H100"], rows)
    rows = [
        ["MemoryChain, return", "`dqn.py`", interval(chain["dqn"], 2)],
        ["20 bits, share solved", "`dqn.py`", interval(results.entries["hindsight"]["dqn"], 2)],
        ["20 bits, share solved", "`her_dqn.py`", interval(results.entries["hindsight"]["her"], 2)],
    ]
    show("beside dqn", results.path, ["Task", "File", "Score"], rows)


def main() -> None:
    known = (repeat_previous, memory_chain, hindsight)
    report(parts.measure("memories.json", known, parts.parser_for(__doc__, known).parse_args()))


if __name__ == "__main__":
    main()
