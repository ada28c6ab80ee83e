from pathlib import Path

from scanrl._config.reference import help_text, markdown
from scanrl._core.modules import load_algorithm, shipped_algorithms


def test_the_reference_is_current():
    page = Path(__file__).parents[2] / "docs" / "reference.md"
    assert page.read_text("utf-8") == markdown(), "run: python -m scanrl._config.reference"


def test_help_lists_a_users_option(write):
    source = shipped_algorithms()["ppo"].read_text()
    extra = '    bonus: int = option(3, "My own.", ge=1)\n    gamma: float'
    mine = load_algorithm(write("mine.py", source.replace("    gamma: float", extra, 1)))
    assert "  policy.bonus=3  [integer ≥ 1]\n      My own.\n" in help_text(mine)
    assert "train.lr=0.0003" in help_text()
    assert "search_space.NAME.low (required)" in help_text(load_algorithm("pbt"))
