"""The manual's `sh` blocks run, page by page, at small budgets. `shell` blocks are not run."""

import re
import shlex
import shutil

import pytest
from runs import ROOT

from scanrl._cli import dispatch

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


def shrunk(words):
    if words[0] == "python":  # an algorithm file, run as a script
        chosen = "workflow_cls" if "pbt" in words[1] else "policy.type"
        words = ["scanrl", "train", *words[2:], f"{chosen}={words[1]}"]
    assert words[0] == "scanrl"
    if words[1] != "train" or "--help" in words:
        return words[1:]
    if any("pbt" in word for word in words):
        return [*words[1:], "num_iters=2", "workflow_steps_per_iter=1", "pop_size=2"]
    return [*words[1:], "train.max_epochs=2", "train.eval_episodes=2", "cluster.num_devices=2"]


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "sh")], ids=lambda p: p.name)
def test_the_commands_run(page, tmp_path, monkeypatch):
    for folder in ("algos", "configs", "examples"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    monkeypatch.chdir(tmp_path)
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        if words := shlex.split(line, comments=True):
            assert dispatch(shrunk(words)) == 0, line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
