"""The problems of a whole config file, whose keys PBT moves and other kits add to."""

from dataclasses import dataclass

from scanrl._config.groups import AGENT_GROUPS, MOUNT
from scanrl._config.spellings import explain_key
from scanrl._core.options import problems


@dataclass
class Problems(problems.Problems):
    mounted: bool = False  # whether the user writes the agent's groups under MOUNT

    def shown(self, key: str) -> str:
        return f"{MOUNT}.{key}" if self.mounted and key.split(".")[0] in AGENT_GROUPS else key

    def explain_unknown(self, key: str) -> str | None:
        return explain_key(key)
