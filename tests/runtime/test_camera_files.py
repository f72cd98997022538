"""Deep files and Pillow images, against the 8-bit picture that they hold."""

import os
import signal
import threading

import cv2
import numpy as np
import pytest
from PIL import Image

import vitedge
from vitedge.data.folders import unlabelled_images, with_bit_depth
from vitedge.models.framing import usual_preprocessing

COLOUR = np.random.default_rng(0).integers(256, size=(20, 30, 3), dtype=np.uint8)
GREY = COLOUR[:, :, :1].repeat(3, 2)


def at_depth(picture, bits):
    return (picture / 255 * (2**bits - 1)).round().astype(np.uint16)


def read(path):
    framing = with_bit_depth(usual_preprocessing((8, 8)), unlabelled_images(path.parent))
    return np.asarray(framing.decode(path))


@pytest.mark.parametrize("bits", [10, 12, 16])
@pytest.mark.parametrize("name", ["grey.png", "grey.tif", "grey.pgm", "x.png", "x.tif", "x.ppm"])
def test_the_bits_that_a_camera_fills_are_found(tmp_path, name, bits):
    picture = GREY if "grey" in name else COLOUR
    levels = at_depth(picture[:, :, 0] if "grey" in name else picture[:, :, ::-1], bits)
    cv2.imwrite(str(tmp_path / name), levels)
    np.testing.assert_array_equal(read(tmp_path / name), picture)


@pytest.mark.parametrize(("kind", "picture"), [("P5", GREY[:, :, :1] // 32), ("P6", COLOUR // 32)])
def test_a_header_that_names_the_highest_level_is_believed_however_dark(tmp_path, kind, picture):
    content = at_depth(picture, 12).astype(">u2").tobytes()
    (tmp_path / "a.pnm").write_bytes(f"{kind} 30 20 4095\n".encode() + content)
    np.testing.assert_array_equal(read(tmp_path / "a.pnm"), np.broadcast_to(picture, COLOUR.shape))


@pytest.fixture(scope="module")
def predictor(made_for):
    return vitedge.Predictor(made_for("onnxruntime", "fp32"), threads=2)


@pytest.mark.parametrize(
    "mode", ["1", "L", "LA", "P", "PA", "RGBA", "CMYK", "YCbCr", "HSV", "RGBa"]
)
def test_a_pillow_image_in_any_mode_is_read_as_it_looks(predictor, mode):
    image = Image.fromarray(COLOUR).convert("RGBA" if mode == "RGBa" else "RGB").convert(mode)
    seen = np.asarray(image.convert("RGBA"))[:, :, :3]
    np.testing.assert_array_equal(predictor.logits(image), predictor.logits(seen))


def test_an_opened_file_gets_the_answer_of_that_file(predictor, tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    Image.fromarray(COLOUR).save(tmp_path / "turned.png", exif=exif)
    cv2.imwrite(str(tmp_path / "deep.png"), at_depth(COLOUR, 16))
    for path in tmp_path.iterdir():
        assert predictor.predict(Image.open(path)).score == predictor.predict_file(path).score


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_process_that_is_forked_in_the_middle_of_a_run_gets_its_answer(predictor):
    expected, stop = predictor.predict(COLOUR).score, threading.Event()

    def camera_loop():
        while not stop.is_set():
            predictor.predict(COLOUR)

    threading.Thread(target=camera_loop, daemon=True).start()
    try:
        for _ in range(10):
            if not (child := os.fork()):
                signal.signal(signal.SIGALRM, signal.SIG_DFL), signal.alarm(20)
                try:
                    os._exit(int(predictor.predict(COLOUR).score != expected))
                finally:
                    os._exit(2)
            assert os.waitpid(child, 0)[1] == 0
    finally:
        stop.set()
