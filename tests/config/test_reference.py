import re
from pathlib import Path

from runs import ALGOS, scanrl_command

from scanrl._config.help import markdown


def test_the_reference_is_current():
    page = Path(__file__).parents[2] / "docs" / "reference.md"
    assert page.read_text("utf-8") == markdown(), "run: python -m scanrl._config.help"


def test_help_lists_a_users_option_and_the_suites(ppo, write):
    def help_of(*words):
        return scanrl_command("train", "--help", *words).stdout

    source = (ALGOS / "ppo.py").read_text()
    extra = '    bonus: int = option(3, "My own.", ge=1)\n    gamma: float'
    mine = write("mine.py", source.replace("    gamma: float", extra, 1))
    own = help_of("--config", ppo, f"policy.type={mine}")
    assert "  policy.bonus=3  [integer ≥ 1]\n      My own.\n" in own
    assert "train.lr=0.0003" in help_of()
    assert re.search(r"env.backend .*\[brax \|.* gymnax \|.* pgx", help_of())
    assert "search_space.NAME.low (required)" in help_of("--config", "pbt/ppo_cartpole")
