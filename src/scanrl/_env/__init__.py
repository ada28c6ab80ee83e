"""From a suite's adapter to the batched, self-resetting `Env` that algorithms see."""
