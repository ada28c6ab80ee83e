"""What the configs for teams score, and Overcooked beside JaxMARL's own script.

python -m benchmarks.teams [smax] [overcooked] [speaker_listener] [simple_tag] --jaxmarl CLONE
"""

import argparse
from pathlib import Path
from statistics import median
from typing import Any

import jax
import jax.numpy as jnp

import scanrl
from benchmarks import parts, peers
from benchmarks.measure import Result, Results, train_in
from benchmarks.parts import SEEDS, interval
from benchmarks.tables import show

_EPISODES = 1000


def smax(folder: Path, args: argparse.Namespace) -> Result:
    def one(seed: int) -> Result:
        result = train_in(folder / str(seed), "mappo_rnn/smax_3m", f"seed={seed}")
        played = parts.printed("eval", folder / str(seed), "--episodes", _EPISODES)
        return {"won": played["info"]["won"]["mean"], "process_s": result["process_s"]}

    return {"seeds": [one(seed) for seed in range(SEEDS)]}


def overcooked(folder: Path, args: argparse.Namespace) -> Result:
    """Whole processes, each with an empty compilation cache. Returns are of sampled actions."""

    def ours(seed: int) -> Result:
        run, cache = folder / str(seed), {"XDG_CACHE_HOME": str(folder / f"cache{seed}")}
        result = train_in(run, "mappo/overcooked", f"seed={seed}", env=cache)
        played = parts.printed("eval", run, "--sample", "--episodes", 100)
        return {"return": played["mean"], "process_s": result["process_s"]}

    def theirs(seed: int) -> Result:
        spec = {
            "clone": str(args.jaxmarl.resolve()),
            "script": "IPPO/ippo_ff_overcooked.py",
            "settings": "ippo_ff_overcooked.yaml",
            "config": {"ENV_KWARGS": {"layout": "cramped_room"}},
            "seeds": 1,
            "steps": 5_000_000,
        }
        return peers.run("jaxmarl", args.peers, spec, peers.ONE_THREAD, seed)

    return {"seeds": [{"scanrl": ours(seed), "jaxmarl": theirs(seed)} for seed in range(SEEDS)]}


def _listening(policy: scanrl.Policy, is_silenced: bool) -> float:
    """The mean return in JaxMARL's own loop. A silenced speaker's message reads as zeros."""
    import jaxmarl

    env: Any = jaxmarl.make("MPE_simple_speaker_listener_v4")
    reset, step = jax.vmap(env.reset), jax.jit(jax.vmap(env.step))
    first, *keys = jax.random.split(jax.random.key(0), (env.max_steps + 2, _EPISODES))
    (obs, state), total = reset(first), jnp.zeros(_EPISODES)
    for key in keys:
        if is_silenced:
            obs["listener_0"] = obs["listener_0"].at[:, -env.dim_c :].set(0.0)
        obs, state, reward, done, _ = step(key, state, policy(obs))
        total += reward["listener_0"]
    assert done["__all__"].all()
    return float(total.mean())


def speaker_listener(folder: Path, args: argparse.Namespace) -> Result:
    train_in(folder / "run", "mappo/speaker_listener", f"num_seeds={SEEDS}")
    policies = [scanrl.load_policy(folder / "run", member) for member in range(SEEDS)]
    return {
        "heard": [_listening(policy, is_silenced=False) for policy in policies],
        "silenced": [_listening(policy, is_silenced=True) for policy in policies],
    }


def simple_tag(folder: Path, args: argparse.Namespace) -> Result:
    train_in(folder / "run", "mappo/simple_tag", f"num_seeds={SEEDS}")
    members = parts.printed("eval", folder / "run", "--member", "all", "--episodes", _EPISODES)
    return {role: [x["roles"][role]["mean"] for x in members] for role in ("adversary", "agent")}


def report(results: Results) -> None:
    def row(config: str, measure: str, seeds: list[Result], key: str, digits: int) -> list[str]:
        seconds = median(seed["process_s"] for seed in seeds)
        return [config, measure, interval([x[key] for x in seeds], digits), f"{seconds:.0f}"]

    entries, rows = results.entries, []
    if found := entries.get("smax"):
        rows.append(row("`mappo_rnn/smax_3m`", "Share of battles won", found["seeds"], "won", 3))
    if found := entries.get("overcooked"):
        ours, theirs = ([seed[kit] for seed in found["seeds"]] for kit in ("scanrl", "jaxmarl"))
        rows.append(row("`mappo/overcooked`", "Return", ours, "return", 0))
        rows.append(row("JaxMARL's IPPO script", "Return", theirs, "training_return", 0))
    if found := entries.get("speaker_listener"):
        for key, measure in {"heard": "Return", "silenced": "With the speaker silenced"}.items():
            rows.append(["`mappo/speaker_listener`", measure, interval(found[key], 1), ""])
    if found := entries.get("simple_tag"):
        for role in ("adversary", "agent"):
            rows.append(["`mappo/simple_tag`", f"Return of `{role}`", interval(found[role], 1), ""])
    show("teams", results.path, ["Config", "Measure", "Score", "Seconds a seed"], rows)


def main() -> None:
    known = (smax, overcooked, speaker_listener, simple_tag)
    parser = parts.parser_for(__doc__, known)
    parser.add_argument("--peers", type=Path, default=peers.FOLDER, help="where peers install")
    parser.add_argument("--jaxmarl", type=Path, help="a clone of JaxMARL, for overcooked")
    args = parser.parse_args()
    if "overcooked" in (args.parts or ["overcooked"]) and not (args.jaxmarl or args.report):
        parser.error("overcooked needs --jaxmarl, a clone of github.com/FLAIROx/JaxMARL")
    report(parts.measure("teams.json", known, args, args))


if __name__ == "__main__":
    main()
