"""Text as Windows saves it, and input past a stated limit."""

import struct
import zlib

import pytest
from PIL import Image

from vitedge.models.card import read_labels
from vitedge.pipeline.recipe import load_recipe
from vitedge.runtime.inputs.images import decode
from vitedge.runtime.inputs.preprocessing import Preprocessing
from vitedge.support.messages import InputError
from vitedge.support.settings import MAX_DEPTH, read_yaml

RECIPE = "name: größe\npasses:\n  - prune_mlp: {ratio: 0.1}\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_recipes_and_labels_open_as_windows_saves_them(tmp_path, encoding):
    (tmp_path / "r.yaml").write_text(RECIPE, encoding, newline="\r\n")
    (tmp_path / "l.txt").write_text("tête \n猫\n\n", encoding, newline="\r\n")
    recipe = load_recipe(tmp_path / "r.yaml")
    assert (recipe.name, recipe.passes[0].ratio) == ("größe", 0.1)
    assert read_labels(tmp_path / "l.txt") == ["tête", "猫"]


@pytest.mark.parametrize("read", [load_recipe, read_labels])
def test_a_code_page_is_not_guessed(tmp_path, read):
    (tmp_path / "old.txt").write_text(RECIPE, "cp1252")
    with pytest.raises(InputError, match=r"old\.txt is not UTF-8"):
        read(tmp_path / "old.txt")


ALIASES = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(25))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[" * (MAX_DEPTH + 1) + "]" * (MAX_DEPTH + 1), "nested over 32 deep"),
        ("[" * 100_000, "nested over 32 deep"),
        (ALIASES, "over 1,000,000 values"),
        ("a: &a [*a]", "over 1,000,000 values"),
        ("#" * 10_000_001, "over 10 MB"),
    ],
    ids=["deep", "deeper", "aliases", "endless", "large"],
)
def test_yaml_past_a_limit_is_refused(tmp_path, text, message):
    (tmp_path / "r.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_recipe(tmp_path / "r.yaml")


def test_yaml_at_the_limit_and_with_aliases_is_read(tmp_path):
    deep = "[" * (MAX_DEPTH - 1) + "]" * (MAX_DEPTH - 1)
    (tmp_path / "r.yaml").write_text(f"a: &a [1]\nb: *a\nc: {deep}")
    found = read_yaml(tmp_path / "r.yaml")
    assert (found["b"], repr(found["c"])) == ([1], deep)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [16_001, 60_000])
def test_too_many_pixels_are_refused_from_the_header(tmp_path, side):
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0)
    chunk = struct.pack(">I", 13) + header + struct.pack(">I", zlib.crc32(header))
    (tmp_path / "huge.png").write_bytes(b"\x89PNG\r\n\x1a\n" + chunk + b"\0\0\0\1IDAT")
    with pytest.raises(InputError, match=r"huge\.png has over 256 megapixels"):
        decode(tmp_path / "huge.png")


@pytest.mark.filterwarnings("error")
def test_a_phones_200_megapixels_open_without_a_warning(tmp_path):
    Image.new("L", (16_320, 12_240), 99).save(tmp_path / "photo.jpg")
    assert decode(tmp_path / "photo.jpg", at_least=1).getpixel((0, 0)) == (99, 99, 99)


def test_a_sliver_that_would_grow_past_the_limit_is_refused(tmp_path):
    covering = Preprocessing((224, 224), (224, 224), "cover", "bilinear", (0,) * 3, (1,) * 3)
    Image.new("L", (16_384, 64)).save(tmp_path / "line scan.png")
    assert covering.load(tmp_path / "line scan.png").shape == (3, 224, 224)
    Image.new("L", (60_000, 1)).save(tmp_path / "sliver.png")
    with pytest.raises(InputError, match=r"sliver\.png is 60000 x 1 px"):
        covering.load(tmp_path / "sliver.png")


def test_postscript_is_never_run(tmp_path):
    Image.new("L", (4, 4)).save(tmp_path / "photo.png", "EPS")
    with pytest.raises(InputError, match="PostScript"):
        decode(tmp_path / "photo.png")
