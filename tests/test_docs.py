"""The manual's `sh` and `python` blocks run in order, page by page, at small budgets.

`shell` and `py` blocks are not run.
"""

import re
import shlex
import shutil
import subprocess
from functools import partial

import pytest
from runs import ROOT, finish, scanrl_command, slow, start

import scanrl

PAGES = [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md"), ROOT / "benchmarks" / "README.md"]
PAGES.sort()
TUTORIAL = ROOT / "docs" / "tutorial.md"
OTHERS = [page for page in PAGES if page != TUTORIAL]
SMALL = ["train.max_epochs=2", "train.eval_episodes=2", "cluster.num_devices=2"]


def blocks(page):
    return re.findall(r"^```(sh|python|diff)\n(.*?)^```", page.read_text(), re.S | re.M)


def shrunk(words):
    if words[0] == "python":  # an algorithm file, run as a script
        chosen = "workflow_cls" if "pbt" in words[1] else "policy.type"
        words = ["scanrl", "train", *words[2:], f"{chosen}={words[1]}"]
    assert words[0] == "scanrl"
    if words[1] != "train" or "--help" in words:
        return words[1:]
    words = [re.sub(r"^(sweep\.config=\[[^,]*),.*\]$", r"\1]", word) for word in words]
    if any(word.startswith("examples/pup") for word in words):
        words += ["env.num_envs=4", "train.batch_size=64", "env.max_episode_steps=5"]
    if any("pbt" in word for word in words):
        return [*words[1:], "num_iters=2", "workflow_steps_per_iter=1", "pop_size=2"]
    return [*words[1:], *SMALL]


def edit(diff, file):
    """Apply a `diff` block. The old lines of each hunk must stand in the file exactly once."""
    for hunk in diff.split("@@\n"):
        lines, source = hunk.splitlines(keepends=True), file.read_text()
        old, new = ("".join(x[1:] for x in lines if x[0] != other) for other in "+-")
        assert source.count(old) == 1, old
        file.write_text(source.replace(old, new))


def short_train(real, config, overrides=(), **options):
    given = [overrides] if isinstance(overrides, dict) else overrides
    return real(config, [*given, *SMALL], **options)


@pytest.mark.parametrize("page", [TUTORIAL, *slow(*filter(blocks, OTHERS))], ids=lambda p: p.name)
def test_the_blocks_run(page, tmp_path, monkeypatch):
    for folder in ("algos", "configs", "examples"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(scanrl, "train", partial(short_train, scanrl.train))
    monkeypatch.setattr(scanrl, "make_train", partial(short_train, scanrl.make_train))
    names, copy = {"__name__": "__main__"}, "mine.py"
    for language, text in blocks(page):
        if language == "python":
            exec(compile(text, page.name, "exec"), names)
        elif language == "diff":
            edit(text, tmp_path / copy)
        else:
            for line in text.replace("\\\n", " ").splitlines():
                if line.startswith("echo "):
                    subprocess.run(line, shell=True, check=True)
                elif line.startswith("python mine.py") and page == TUTORIAL:  # as it is written
                    result = finish(start(*shlex.split(line)[1:], *SMALL))
                    assert result.returncode == 0, (line, result.stderr)
                elif words := shlex.split(line, comments=True):
                    copy = words[-1] if words[1] == "copy" else copy
                    result = scanrl_command(*shrunk(words))
                    assert result.returncode == 0, (line, result.stdout, result.stderr)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.S | re.M)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", prose):
        target = page.parent / (file or page.name)
        assert target.exists() and (not anchor or anchor in anchors(target)), (file, anchor)
