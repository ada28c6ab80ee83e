"""Where a run came from: its command line, its project's commit and scanrl's shipped files."""

import os
import shlex
import subprocess
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from scanrl._config.code import releases


def of_run(folders: Iterable[Path], earlier: Mapping[str, Any] | None) -> dict[str, Any]:
    """Keys of the summary. The first of `folders` that is under git counts as the project."""
    now = {"command": shlex.join(sys.orig_argv), "git": _git(folders)}
    if earlier is None:
        return now | {"shipped": releases.mark(), "resumes": []}
    first = {key: earlier.get(key) for key in now} | {"shipped": shipped_mark(earlier)}
    return first | {"resumes": [*earlier.get("resumes", ()), now]}


def shipped_mark(summary: Mapping[str, Any]) -> str:
    """Which shipped files a run began with. The first release did not record it."""
    return summary.get("shipped") or releases.mark(releases.releases()[0])


def _git(folders: Iterable[Path]) -> dict[str, Any] | None:
    above = (each for folder in folders for each in (folder, *folder.parents))
    if not (top := next((folder for folder in above if os.path.exists(folder / ".git")), None)):
        return None
    words = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "-uno"]
    try:
        lines = subprocess.run(words, cwd=top, capture_output=True, timeout=10).stdout.splitlines()
    except (OSError, subprocess.TimeoutExpired):
        return None
    commit = next((x.split()[2].decode() for x in lines if x.startswith(b"# branch.oid ")), None)
    if commit in (None, "(initial)"):
        return None
    return {"commit": commit, "dirty": any(not line.startswith(b"#") for line in lines)}
