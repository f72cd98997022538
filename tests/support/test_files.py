"""Filling a folder of the user's, however that ends."""

import subprocess
import sys

import pytest

from vitedge.support.files import contents_of, filling
from vitedge.support.messages import InputError, printable

KILLED = """
import os, pathlib, sys
from vitedge.support.files import filling
moves, rename = iter(range(int(sys.argv[2]))), pathlib.Path.rename
pathlib.Path.rename = lambda *both: rename(*both) if next(moves, -1) >= 0 else os._exit(9)
with filling(pathlib.Path(sys.argv[1])) as place:
    for name in "abc":
        (place / name).touch()
"""


@pytest.mark.parametrize("moves", [0, 2])
def test_what_a_kill_leaves_is_cleared_and_the_folder_itself_stays(tmp_path, moves):
    (tmp_path / "lost+found").mkdir()
    tmp_path.chmod(0o2770)
    before = tmp_path.stat()
    assert subprocess.run([sys.executable, "-c", KILLED, tmp_path, str(moves)]).returncode == 9
    assert len([*tmp_path.iterdir()]) == 2 + moves and not contents_of(tmp_path)
    (tmp_path / "c").write_text("the user's")
    assert contents_of(tmp_path) == [tmp_path / "c"]
    with filling(tmp_path) as place:
        (place / "d").touch()
        with pytest.raises(InputError, match="Another command"), filling(tmp_path):
            pass
    assert sorted(path.name for path in tmp_path.iterdir()) == ["c", "d", "lost+found"]
    assert (tmp_path.stat().st_ino, tmp_path.stat().st_mode) == (before.st_ino, before.st_mode)


def test_a_failure_leaves_nothing(tmp_path):
    with pytest.raises(ZeroDivisionError), filling(tmp_path / "new") as place:
        (place / "a").write_text(str(1 / 0))
    assert not [*tmp_path.iterdir()]


def test_text_in_any_script_stays_and_only_controls_are_escaped():
    text = "傷\u3000あり ترک\u200cخورد type\xa0B 👩\u200d🔧 \u200fא"
    assert printable(text) == text
    assert printable("a\x1b[1m\n\u202eb") == r"a\x1b[1m\n\u202eb"
