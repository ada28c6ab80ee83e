"""Exploitability in Kuhn poker, and what search and training gain in Connect Four.

python -m benchmarks.games [poker] [connect_four]
"""

from pathlib import Path

import jax
import numpy as np

import scanrl
from benchmarks import parts, peers
from benchmarks.measure import Result, Results, train_in
from benchmarks.parts import SEEDS
from benchmarks.tables import show

_KUHN = "ppo_selfplay/kuhn_poker"
_OPPONENTS_CHIPS = {"": 0, "p": 0, "b": 1, "pb": 1}  # by OpenSpiel's names for the moves so far
_MATCH = ("--games", 200, "--opening", 2)


def _chances_of_betting(run: Path, member: int) -> dict[str, float]:
    """By OpenSpiel's name for what the player knows. In pgx, action 0 bets."""
    cfg, env = scanrl.build(_KUHN)
    actor = scanrl.load_algorithm("ppo_selfplay").actor
    params, found = scanrl.load_policy(run, member).agent.params["actor"], {}
    for card in range(3):
        for moves, chips in _OPPONENTS_CHIPS.items():
            obs = np.isin(np.arange(7), [card, 3, 5 + chips])[None]
            logits = actor(cfg, env, params, obs, None).logits[0]
            found[f"{card}{moves}"] = float(jax.nn.softmax(logits)[0])
    return found


def poker(folder: Path, place: Path) -> Result:
    train_in(folder / "run", _KUHN, f"num_seeds={SEEDS}")
    policies = [_chances_of_betting(folder / "run", member) for member in range(SEEDS)]
    policies.append(dict.fromkeys(policies[0], 0.5))
    judged = peers.run("openspiel", place, {"policies": policies}, None, 0, script="judge")
    return {"seeds": judged["exploitability"][:-1], "uniform": judged["exploitability"][-1]}


def connect_four(folder: Path, place: Path) -> Result:
    zero, ppo = folder / "alphazero", folder / "ppo_selfplay"
    for run in (zero, ppo):
        train_in(run, f"{run.name}/connect_four")
    searching = [f"{{run: {zero}, search: {count}}}" for count in (16, 64)]
    return {
        "match": parts.printed("match", zero, *searching, ppo, "random", *_MATCH)["ratings"],
        "history": parts.printed("match", zero, "--history", *_MATCH)["ratings"],
    }


def report(results: Results) -> None:
    def elo(row: Result) -> str:
        return "{value:,.0f} [{low:,.0f}, {high:,.0f}]".format(**row["elo"])

    if kuhn := results.entries.get("poker"):
        rows = [["Uniform play", f"{kuhn['uniform']:.3f}"]]
        rows += [[f"Seed {seed}", f"{x:.3f}"] for seed, x in enumerate(kuhn["seeds"])]
        show("poker", results.path, ["Policy", "Exploitability, chips a hand"], rows)
    if game := results.entries.get("connect_four"):
        rows = [[row["player"], elo(row)] for row in game["match"]]
        show("connect four", results.path, ["Player", "Elo"], rows)
        rows = [[f"{row['step']:,}", elo(row)] for row in game["history"]]
        show("connect four history", results.path, ["Steps", "Elo"], rows)


def main() -> None:
    known = (poker, connect_four)
    parser = parts.parser_for(__doc__, known)
    parser.add_argument("--peers", type=Path, default=peers.FOLDER, help="where peers install")
    args = parser.parse_args()
    report(parts.measure("games.json", known, args, args.peers))


if __name__ == "__main__":
    main()
