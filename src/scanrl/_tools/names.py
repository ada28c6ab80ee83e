"""Naming methods, so that each has one name on all tasks and no two share a name on any."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from scanrl._store.records import Summary

Parts = tuple[str, ...]

_WORD_START, _WORD_END = r"(?<![^\W_])", r"(?![^\W_])"
_SEED = re.compile(rf"{_WORD_START}(s|seeds?[-_=]?)\d+{_WORD_END}", re.IGNORECASE)


class Claim(NamedTuple):
    """What would tell one method from the others on its task."""

    name: str  # its first choice
    suffix: str  # what follows the folder's name, if it is named by that
    task: str
    parts: Parts  # of the path to its folder or file
    owner: Hashable = None  # claims with one owner, such as a sweep's settings, are named alike


def of_algorithm(summary: Summary) -> str:
    return summary["algorithm"] + (" PBT" if summary.get("pbt") else "")


def told_apart(claims: Sequence[Claim], bare: bool) -> list[str]:
    """Each claim's name. One that is ambiguous on any task gives way, on all, to a path's end.

    With `bare`, whatever in a path says which task it is for is left out.
    """
    owners = [claim.owner or index for index, claim in enumerate(claims)]
    depth: Counter[Hashable] = Counter()
    labels, paths = [claim.name for claim in claims], [claim.parts for claim in claims]
    if bare and (confused := _confused(labels, claims)):
        paths = _without_tasks(claims, confused)
    for _ in range(1 + max(map(len, paths))):
        if not (confused := _confused(labels, claims)):
            return labels
        depth.update({owners[index] for index in confused})
        labels = [
            "/".join(path[-depth[owner] :]) + claim.suffix if depth[owner] and path else claim.name
            for claim, path, owner in zip(claims, paths, owners, strict=True)
        ]
    seen: Counter[tuple[str, str]] = Counter()
    for index in _confused(labels, claims):
        seen[key := (labels[index], claims[index].task)] += 1
        labels[index] = f"{claims[index].name} #{seen[key]}"
    return labels


def _confused(labels: list[str], claims: Sequence[Claim]) -> list[int]:
    uses = Counter(zip(labels, (claim.task for claim in claims), strict=True))
    ambiguous = {label for (label, _), count in uses.items() if count > 1}
    return [index for index, label in enumerate(labels) if label in ambiguous]


def _without_tasks(claims: Sequence[Claim], confused: list[int]) -> list[Parts]:
    """`base/cp` loses its last folder if each task has its own, and `cartpole_base` a word."""
    paths = [claim.parts for claim in claims]
    while all(paths[index] for index in confused):
        last = defaultdict(set)
        for index in confused:
            last[claims[index].task].add(paths[index][-1])
        if any(len(each) > 1 for each in last.values()) or len(set().union(*last.values())) < 2:
            break
        for index in confused:
            paths[index] = paths[index][:-1]
    return [_without(_spellings(c.task), path) for c, path in zip(claims, paths, strict=True)]


def _spellings(task: str) -> re.Pattern[str]:
    """`MountainCar-v0`, `mountaincar`, `mountain_car` and the like."""
    forms = (task, re.split(r"[- ]", task)[0])
    humps = (re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", form) for form in forms)
    either = "|".join("[-_]?".join(words) or re.escape(task) for words in humps)
    return re.compile(f"{_WORD_START}({either}){_WORD_END}", re.IGNORECASE)


def _without(words: re.Pattern[str], path: Parts) -> Parts:
    def rest(part: str) -> str:
        if not (found := words.search(part)):
            return part
        before, after = part[: found.start()], part[found.end() :]
        return before + after[1:] if after else before[:-1]

    return tuple(filter(None, map(rest, path)))


def shared_path(paths: Sequence[Parts]) -> Parts:
    """What pooled runs' paths have in common: `base_s0` and `base_more` give `base`.

    Seeds' numbers are left out. Of names that share no word, the first stands for all.
    """
    paths = [_without(_SEED, path) for path in paths]
    first = paths[0]
    if all(path == first for path in paths) or len(set(map(len, paths))) > 1:
        return min(paths, key=len)
    shared = []
    for parts in zip(*paths, strict=True):
        words = [re.findall(r"[-_]?[^-_]+", part) for part in parts]
        text = "".join(word for word in words[0] if all(word in each for each in words))
        if len(set(parts)) == 1:
            shared.append(parts[0])
        elif text or not all(part.isdigit() for part in parts):
            shared.append(text.lstrip("-_") or parts[0])
    return tuple(shared)
