import io

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import vitedge
from vitedge.runtime.inputs.files import expand_paths, find_inputs
from vitedge.runtime.inputs.images import decode
from vitedge.support.messages import InputError

ORIENTATION_TAG = 0x0112
UPRIGHT = np.random.default_rng(0).integers(0, 256, (6, 10, 3), dtype=np.uint8)
# How a camera stores the upright scene under each EXIF orientation.
STORED = {
    1: UPRIGHT,
    2: UPRIGHT[:, ::-1],
    3: UPRIGHT[::-1, ::-1],
    4: UPRIGHT[::-1],
    5: UPRIGHT.transpose(1, 0, 2),
    6: np.rot90(UPRIGHT),
    7: UPRIGHT[::-1, ::-1].transpose(1, 0, 2),
    8: np.rot90(UPRIGHT, -1),
}


def oriented(orientation):
    exif = Image.Exif()
    exif[ORIENTATION_TAG] = orientation
    return exif


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
@pytest.mark.parametrize("orientation", STORED)
def test_every_orientation_decodes_upright(tmp_path, orientation, suffix):
    path = tmp_path / f"scene.{suffix}"
    Image.fromarray(STORED[orientation]).save(path, exif=oriented(orientation), lossless=True)
    np.testing.assert_array_equal(decode(path), UPRIGHT)


def test_real_photos_of_one_scene_agree_in_every_orientation(real_data):
    def thumbnail(orientation):
        image = decode(real_data / "image-formats" / "exif" / f"Landscape_{orientation}.jpg", 64)
        assert image.width > image.height
        return np.asarray(image.resize((24, 16)), float)

    for orientation in range(9):
        assert np.abs(thumbnail(orientation) - thumbnail(1)).mean() < 3


@pytest.mark.parametrize(
    ("mode", "colour", "suffix", "expected"),
    [
        ("1", 1, "png", (255, 255, 255)),
        ("L", 90, "png", (90, 90, 90)),
        ("LA", (90, 255), "png", (90, 90, 90)),
        ("P", (200, 30, 10), "png", (200, 30, 10)),
        ("RGBA", (200, 30, 10, 128), "png", (200, 30, 10)),
        ("CMYK", (0, 255, 255, 0), "jpg", (255, 0, 0)),
        ("I;16", 32896, "png", (128, 128, 128)),
        ("I;16", 65535, "tif", (255, 255, 255)),
        ("I;16B", 32896, "tif", (128, 128, 128)),
    ],
)
def test_every_mode_becomes_eight_bit_rgb(tmp_path, mode, colour, suffix, expected):
    path = tmp_path / f"flat.{suffix}"
    Image.new(mode, (8, 8), colour).save(path)
    np.testing.assert_array_equal(decode(path), np.full((8, 8, 3), expected))


@pytest.mark.filterwarnings("error")
def test_pngsuite_decodes_with_its_contrast_and_without_warnings(real_data):
    paths = find_inputs(real_data / "image-formats" / "png")
    assert len(paths) > 50
    for path in paths:
        pixels = np.asarray(decode(path))
        assert pixels.shape == (32, 32, 3)
        assert (pixels == 255).mean() < 0.75, path.name


def test_floating_point_pixels_are_refused(tmp_path):
    Image.new("F", (4, 4), 0.5).save(tmp_path / "depth.tif")
    with pytest.raises(InputError, match="floating-point"):
        decode(tmp_path / "depth.tif")


@pytest.mark.parametrize("kept_share", [0, 0.1, 0.8])
def test_a_truncated_file_is_refused_by_name(tmp_path, kept_share):
    path = tmp_path / "cut.jpg"
    Image.fromarray(UPRIGHT).resize((200, 120)).save(path)
    path.write_bytes(path.read_bytes()[: int(kept_share * path.stat().st_size)])
    with pytest.raises(InputError, match=r"cut\.jpg cannot be read"):
        decode(path)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "BMP", "WEBP"])
@given(position=st.integers(0, 150), byte=st.integers(0, 255))
def test_a_damaged_byte_gives_an_image_or_a_plain_error(tmp_path_factory, kind, position, byte):
    file = io.BytesIO()
    Image.fromarray(UPRIGHT).save(file, kind, exif=oriented(6))
    content = bytearray(file.getvalue())
    content[position % len(content)] = byte
    path = tmp_path_factory.getbasetemp() / "damaged.image"
    path.write_bytes(content)
    try:
        assert decode(path).mode == "RGB"
    except InputError as error:
        assert "damaged.image" in str(error)


def test_a_photo_with_a_mistyped_exif_field_still_decodes_upright(tmp_path):
    exif = oriented(6)
    exif[0x010F] = "a camera maker"
    # The maker's text is relabelled as the resolution, which must be a number.
    mistyped = exif.tobytes().replace(b"\x01\x0f\x00\x02", b"\x01\x1a\x00\x02")
    assert mistyped != exif.tobytes()
    Image.fromarray(STORED[6]).save(tmp_path / "scene.png", exif=mistyped)
    np.testing.assert_array_equal(decode(tmp_path / "scene.png"), UPRIGHT)


def test_finding_images_skips_clutter_and_survives_a_link_loop(tmp_path):
    wanted = ["a/1.JPG", "a/deep/2.png", "b.webp"]
    for name in [*wanted, "a/._1.JPG", "a/notes.txt", ".git/3.png", "__MACOSX/4.png"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    assert find_inputs(tmp_path) == [tmp_path / name for name in wanted]


def test_paths_keep_their_order_and_folders_expand(tmp_path):
    (tmp_path / "folder").mkdir()
    files = [tmp_path / "z.png", tmp_path / "folder" / "a.png"]
    for file in files:
        file.touch()
    assert expand_paths([files[0], tmp_path / "folder"]) == files


def test_a_missing_path_or_an_empty_folder_is_refused(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        expand_paths([tmp_path / "absent.png"])
    with pytest.raises(InputError, match="holds no images"):
        expand_paths([tmp_path])


@pytest.mark.slow
@pytest.mark.parametrize("bits", [10, 12, 14, 16])
def test_a_cameras_depth_is_found_stored_and_applied(bits, vit_folder, colours, tmp_path):
    for file in colours.glob("*/*/[0-4].png"):
        grey = np.asarray(Image.open(file))[..., 0]
        for name, levels in (
            ("8", grey),
            ("16", (grey / 255 * (2**bits - 1)).round().astype("u2")),
        ):
            (path := tmp_path / name / file.relative_to(colours)).parent.mkdir(
                parents=True, exist_ok=True
            )
            Image.fromarray(levels).save(path)
    for name in ("8", "16"):
        vitedge.finetune(vit_folder, tmp_path / name, tmp_path / f"run{name}", mode="probe")
    shallow, deep = (vitedge.Predictor(tmp_path / name) for name in ("run8", "run16"))
    file = tmp_path / "16/val/red/0.png"
    expected = shallow.predict_file(tmp_path / "8/val/red/0.png").score
    assert deep.predict_file(file).score == deep(np.asarray(Image.open(file))).score
    assert deep.predict_file(file).score == pytest.approx(expected, abs=1e-3)
    scores = (vitedge.evaluate(tmp_path / "run8", tmp_path / name).top1 for name in ("8", "16"))
    assert len(set(scores)) == 1
    if bits <= 12:
        with pytest.raises(InputError, match="camera of 10 or 12 bits"):
            shallow.predict_file(file)
        with pytest.raises(InputError, match=f"which {bits} bits cannot"):
            deep(np.full((8, 8), 2**bits, np.uint16))


def test_colour_that_fills_few_of_its_16_bits_is_refused_by_a_bundle_of_8(made_for, tmp_path):
    cv2.imwrite(str(tmp_path / "a.png"), np.full((8, 8, 3), 1000, np.uint16))
    with pytest.raises(InputError, match="camera of 10 or 12 bits"):
        vitedge.Predictor(made_for("onnxruntime", "fp32")).predict_file(tmp_path / "a.png")
