"""`--calibration` on folders of images, sounds and safetensors."""

import json
import wave

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from scipy.io import wavfile

import lowerdeck
from lowerdeck import InputError
from lowerdeck.execute.data_files import CalibrationFiles
from toolkit import export

PIXELS = torch.arange(4 * 6 * 3, dtype=torch.uint8).reshape(4, 6, 3) * 3
SOUND = torch.tensor([0, 0.5, -0.5, -1, 0.25, 0.75])


def read(path, *example, preprocess=None):
    program = export(lambda *inputs: [x + 1 for x in inputs], *example)
    return [list(batch) for batch in CalibrationFiles([path], program, preprocess)]


def picture(path, mode="RGB", **options):
    path.parent.mkdir(exist_ok=True)
    Image.fromarray(PIXELS.numpy()).convert(mode).save(path, **options)


@pytest.mark.parametrize("wanted", [PIXELS[None], PIXELS.permute(2, 0, 1)[None], PIXELS])
def test_raw_pixels_come_in_the_models_layout_from_folders_of_classes(tmp_path, wanted):
    picture(tmp_path / "cats" / "a.PNG")
    picture(tmp_path / "dogs" / "b.png", "RGBA")
    (tmp_path / "dogs" / "._b.png").write_text("a Mac's notes")
    torch.testing.assert_close(read(tmp_path, wanted.contiguous()), [[wanted]] * 2)


def test_images_reach_the_function_upright_and_in_rgb(tmp_path):
    turned = Image.Exif()
    turned[0x0112] = 6
    picture(tmp_path / "1.jpg", "CMYK", exif=turned)
    picture(tmp_path / "2.png", "P")
    seen = []
    read(tmp_path, SOUND, preprocess=lambda x: seen.append((x.mode, x.size)) or SOUND.numpy())
    assert seen == [("RGB", (4, 6)), ("RGB", (6, 4))]


def test_sixteen_bit_image_is_not_clipped(tmp_path):
    depths = np.arange(24, dtype=np.uint16).reshape(4, 6) * 1000
    Image.fromarray(depths).save(tmp_path / "depth.png")
    ((found,),) = read(tmp_path, torch.zeros(4, 6), preprocess=lambda x: np.array(x, "f4"))
    assert found.max() == 23000


def test_every_width_of_sample_is_scaled_alike(tmp_path):
    for name, stored in (
        ("u1", SOUND * 128 + 128),
        ("i2", SOUND * 2**15),
        ("i4", SOUND * 2**31),
        ("f4", SOUND),
    ):
        wavfile.write(tmp_path / f"{name}.wav", 16000, stored.numpy().astype(name))
    with wave.open(str(tmp_path / "i3.wav"), "wb") as file:
        file.setparams((1, 3, 16000, 0, "NONE", ""))
        file.writeframes(b"".join(int(x * 2**23).to_bytes(3, "little", signed=True) for x in SOUND))
    torch.testing.assert_close(read(tmp_path, SOUND[None]), [[SOUND[None]]] * 5)


def test_function_gets_a_sounds_channels_and_rate(tmp_path):
    wavfile.write(tmp_path / "a.wav", 8000, torch.stack([SOUND, -SOUND], 1).numpy())
    found = read(tmp_path, SOUND, preprocess=lambda samples, rate: samples[1] * rate)
    torch.testing.assert_close(found, [[SOUND * -8000]])


def test_safetensors_go_by_name(tmp_path):
    named = {"inputs_1": SOUND, "inputs_0": SOUND * 2, "labels": torch.arange(3)}
    safetensors.torch.save_file(named, tmp_path / "a.safetensors")
    torch.testing.assert_close(read(tmp_path, SOUND + 1, SOUND + 2), [[SOUND * 2, SOUND]])


def test_images_beside_arrays_are_left_alone(tmp_path):
    picture(tmp_path / "preview.png")
    np.save(tmp_path / "data.npy", SOUND.numpy())
    assert len(read(tmp_path, SOUND)) == 1


@pytest.mark.parametrize(
    ("example", "preprocess", "message"),
    [
        (PIXELS.float(), None, r"a.png holds torch.uint8\[4, 6, 3\].*--preprocess FILE.py"),
        (PIXELS[:2], None, r"takes torch.uint8\[2, 6, 3\].*--preprocess"),
        (PIXELS, lambda image: 1 / 0, "raised ZeroDivisionError.*a.png"),
        (PIXELS, lambda image: image, "has to return tensors or arrays.*returned Image"),
    ],
)
def test_nothing_is_guessed(tmp_path, example, preprocess, message):
    picture(tmp_path / "a.png")
    with pytest.raises(InputError, match=message):
        read(tmp_path, example, preprocess=preprocess)


@pytest.mark.parametrize("name", ["a.png", "a.wav", "a.safetensors"])
def test_damaged_file_is_named(tmp_path, name):
    (tmp_path / name).write_bytes(b"RIFF and no more")
    with pytest.raises(InputError, match=f"{name} is truncated, or is not"):
        read(tmp_path, PIXELS)


DETECTOR = """
import numpy, torch, torchvision

class Detector(torch.nn.Linear):
    def forward(self, rows):
        corners = super().forward(rows)
        return torchvision.ops.nms(torch.cat([corners, corners + 1], 1), corners[:, 0], 0.99)

def model():
    return Detector(18, 2).eval(), (torch.rand(4, 18),)

def rows(image):
    return numpy.array(image).reshape(4, 18) / 255
"""


def test_command_takes_a_function_and_a_bound(cli, tmp_path):
    picture(tmp_path / "photos" / "a.png")
    (source := tmp_path / "tiny_detector.py").write_text(DETECTOR)
    words = ["lower", f"{source}:model", "-t", "xnnpack-int8", "--json", "--max-detections=2"]
    words += [f"--calibration={tmp_path / 'photos'}", f"--preprocess={source}:rows"]
    status, printed, errors = cli(*words)
    assert status == 0, errors
    (method,) = json.loads(printed)["methods"]
    assert method["outputs"][0]["shape"] == [2]


def test_a_folder_is_read_all_the_way_down_and_the_rest_is_named(tmp_path):
    data, elsewhere = tmp_path / "data", tmp_path / "elsewhere"
    data.mkdir()
    picture(data / "preview.png")
    for suffix in ("bmp", "tiff", "webp"):
        picture(data / "cats" / f"a.{suffix}", lossless=True)
    picture(elsewhere / "b.png")
    (data / "dogs").symlink_to(elsewhere)
    (elsewhere / "loop").symlink_to(data)
    (data / "notes.txt").write_text("cats and dogs")
    np.save(data / "labels.npy", np.arange(4))
    torch.testing.assert_close(read(data, PIXELS), [[PIXELS]] * 5)
    source = CalibrationFiles([data], program := export(lambda x: x + 1, PIXELS))
    (warning,) = lowerdeck.lower(program, calibration=source).report.warnings[-1:]
    assert warning.startswith("5 files") and warning.endswith("not labels.npy, notes.txt")
