"""What must be equal for two runs to differ only in their seeds."""

import contextlib
import hashlib
import re
from pathlib import Path
from typing import Any

import yaml

from scanrl._config.code.entries import MANIFEST, read_manifest
from scanrl._core.errors import InputError
from scanrl._store.differences import flat
from scanrl._store.records import Summary

# The seeds, and where a run is trained and recorded. Swept values are compared member by member.
_FREE = re.compile(
    r"seed|num_seeds|sweep(\..*)?|debug|verbose|log\..*|"
    r"cluster\.(num_devices|coordinator_address|num_processes|process_id|timeout_s|deterministic)|"
    r"(target_workflow\.)?(train\.(save_interval|save_dir)|buffer\.storage\.device)"
)
_OPTIONS = re.compile(r"policy|train(?!\.schedule)|buffer")


def recipe(run: Path, summary: Summary) -> dict[str, str]:
    """The run's settings and code, by name. Its tunable options are left to its members."""
    tunable = summary["members"][0]["hyper"]
    found = {
        key: value
        for key, value in flat(_config(run)).items()
        if not _FREE.fullmatch(key)
        and not (_OPTIONS.match(key) and key.rpartition(".")[2] in tunable)
    }
    found |= {key: summary.get(key) for key in ("algorithm", "task", "pbt")}
    found["budget"] = summary.get("budget", summary["steps"])
    try:
        found |= {file.name: _digest(file) for file in run.glob("*.py")}
        if files := (read_manifest(run) or {}).get("files"):
            found[MANIFEST] = sorted(str(file["sha256"]) for file in files)
    except (OSError, ValueError) as error:
        raise InputError(f"--pool: cannot read the code in {run}: {error}.") from None
    return {key: repr(value) for key, value in found.items()}


def _config(run: Path) -> Any:
    path = run / "config.yaml"
    with contextlib.suppress(FileNotFoundError):
        try:
            return yaml.load(path.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        except yaml.YAMLError:
            raise InputError(f"{path} is damaged. Restore it from a copy.") from None
    return {}


def _digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes().replace(b"\r\n", b"\n")).hexdigest()
