"""What people call the sides of a split, in the name of a folder, a table, a column or a cell."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from vitedge.support.messages import InputError

TRAIN, VAL, TEST, UNLABELLED = "train", "val", "test", "unlabelled"
# Of two names for one side, the earlier is taken.
WORDS = {
    TRAIN: (
        "train training trainval trn treino entrenamiento entrainement trainingsdaten 训练 训练集"
    ),
    VAL: "val valid validation validate validating dev eval evaluation holdout heldout 验证 验证集",
    TEST: "test testing tst teste prueba testdaten 测试 测试集",
    UNLABELLED: "pred predict prediction predictions unlabeled unlabelled inference",
}
SIDES = {word: side for side, words in WORDS.items() for word in words.split()}
# They say only that a folder holds images.
HOLDERS = (
    *("images", "image", "imgs", "img", "photos", "pictures", "pics", "frames", "clips", "videos"),
    *("data", "dataset", "files"),
)
FILLERS = (*HOLDERS, "set", "split", "dir", "folder", "samples", "list", "labels", "label")
JOINED = re.compile(rf"\b({'|'.join(SIDES)})({'|'.join(FILLERS)})\b")


@dataclass(frozen=True)
class SideName:
    """`rest` are its words that say something else, as in `seg_train` or `test tube`."""

    word: str
    rest: tuple[str, ...]
    is_bare: bool

    @property
    def side(self) -> str:
        return SIDES[self.word]


def words_of(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W\d_]+", " ", name).lower()
    return JOINED.sub(r"\1 \2", re.sub(r"\b(hold|held) out\b", r"\1out", spaced)).split()


def side_name(name: str) -> SideName | None:
    words = words_of(name)
    found = sorted((word for word in words if word in SIDES), key=list(SIDES).index)
    sides = {SIDES[word] for word in found}
    if len(sides) != 1 and sides != {TRAIN, VAL}:
        return None
    rest = tuple(word for word in words if word not in (*found, *FILLERS))
    return SideName(found[0], rest, name.strip().lower() == found[0])


def side_of(name: str) -> str | None:
    """For a name that is known to be a side's, whatever else it says."""
    return found.side if (found := side_name(name)) else None


def name_a_split(names: Iterable[str]) -> bool:
    sides = set(map(side_of, names))
    return None not in sides and TRAIN in sides and len(sides) > 1


def sides_among(paths: Collection[Path]) -> dict[str, Path]:
    """Of the folders or the tables in one folder, that for each side.

    A name with other words in it counts only beside another side, as it may be a class's.
    """
    named = {path: side_name(path.stem if path.is_file() else path.name) for path in paths}
    names = {path: name for path, name in named.items() if name}
    is_split = name_a_split(name.word for name in names.values()) and len(names) == len(paths)

    def counts(name: SideName) -> bool:
        has_twin = any(x.rest == name.rest and x.side != name.side for x in names.values())
        return not name.rest or has_twin or is_split

    def rank(path: Path) -> tuple[bool, bool, int]:
        return bool(names[path].rest), not names[path].is_bare, list(SIDES).index(names[path].word)

    found: dict[str, Path] = {}
    for side in WORDS:
        own = sorted((x for x in names if names[x].side == side and counts(names[x])), key=rank)
        if own[1:] and rank(own[0]) == rank(own[1]) and side in (TRAIN, VAL):
            raise InputError(
                f"{own[0]} and {own[1]} could be two parts of the {side} side, or two different "
                f"data sets or classes. Put all of that side under the one name `{side}`, or "
                "give --data only what is meant."
            )
        found |= {side: own[0]} if own else {}
    return found
