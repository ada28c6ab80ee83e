"""Print OpenSpiel's exploitability of some policies for Kuhn poker, as JSON."""

import json
import sys

import pyspiel
from open_spiel.python.algorithms.exploitability import exploitability
from open_spiel.python.policy import TabularPolicy


def main(first_seed: int, policies: list[dict[str, float]]) -> None:
    """A policy is its chance of betting in each information state. Nothing is random."""
    game, found = pyspiel.load_game("kuhn_poker"), []
    for chances in policies:
        policy = TabularPolicy(game)
        for state in policy.state_lookup:
            policy.policy_for_key(state)[:] = 1 - chances[state], chances[state]
        found.append(exploitability(game, policy))
    print(json.dumps({"exploitability": found}))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
