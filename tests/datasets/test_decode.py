"""Tests of image decoding, the evaluation transform and the image cache."""

import struct
import zlib
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image
from torchvision import transforms

from mscvit_mm.datasets.inspection import check_images
from mscvit_mm.datasets.io.cache import ImageCache
from mscvit_mm.datasets.io.decode import UnreadableImageError, read_image
from mscvit_mm.datasets.io.eval_transform import EvalTransform
from mscvit_mm.utils.process import configure_process
from tests.helpers import find_samples, make_noisy_image, make_photo, save_image

# Red above blue on the left, and gray on the right.
PIXELS = np.full((32, 48, 3), 128, np.uint8)
PIXELS[:16, :16], PIXELS[16:, :16] = (255, 0, 0), (0, 0, 255)


def assert_decodes_to(path, expected):
    actual = np.asarray(read_image(path), int)
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).mean() < 4


@pytest.mark.parametrize(
    ("filename", "image_format", "mode"),
    [
        ("a.JPG", "JPEG", "RGB"),
        ("a.jpeg", "JPEG", "CMYK"),
        ("a.png", "PNG", "RGBA"),
        ("a.bmp", "BMP", "RGB"),
        ("a.webp", "WEBP", "RGB"),
        ("a.tif", "TIFF", "CMYK"),
        ("a.jp2", "JPEG2000", "RGB"),
        ("gif.jpg", "GIF", "P"),
    ],
)
def test_read_image_format(tmp_path, filename, image_format, mode):
    image = Image.fromarray(PIXELS)
    image = image.quantize() if mode == "P" else image.convert(mode)
    assert_decodes_to(save_image(image, tmp_path / filename, image_format), PIXELS)


@pytest.mark.parametrize(("dtype", "scale"), [(np.uint8, 1), (np.uint16, 257)])
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_read_image_grayscale(tmp_path, suffix, dtype, scale):
    grayscale = PIXELS[..., 0]
    path = save_image(Image.fromarray(grayscale.astype(dtype) * scale), tmp_path / f"a.{suffix}")
    assert_decodes_to(path, np.dstack([grayscale] * 3))


@pytest.mark.parametrize(("mode", "save_options"), [("RGBA", {}), ("P", {"transparency": 0})])
def test_transparent_pixels_become_white(tmp_path, mode, save_options):
    path = save_image(Image.new(mode, (4, 4)), tmp_path / "a.png", **save_options)
    assert_decodes_to(path, np.full((4, 4, 3), 255))


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_exif_rotation(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    path = save_image(Image.fromarray(np.rot90(PIXELS)), tmp_path / f"a.{suffix}", exif=exif)
    assert_decodes_to(path, PIXELS)


@pytest.mark.parametrize(
    ("filename", "corrupt"),
    [
        ("empty.jpg", lambda _: b""),
        ("truncated.jpg", lambda content: content[:-900]),
        ("text.png", lambda _: b"%!PS"),
    ],
)
def test_corrupt_file_error_contains_filename(tmp_path, filename, corrupt):
    valid_path = save_image(make_noisy_image((99, 99, 99), 0, (99, 99)), tmp_path / "valid.jpg")
    (tmp_path / filename).write_bytes(corrupt(valid_path.read_bytes()))
    with pytest.raises(UnreadableImageError, match=filename):
        read_image(tmp_path / filename, 8)


def test_oversized_image_rejected_from_header(tmp_path):
    content = bytearray(save_image(Image.new("L", (1, 1)), tmp_path / "huge.png").read_bytes())
    content[16:24] = struct.pack(">II", 30_000, 30_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "huge.png").write_bytes(content)
    with pytest.raises(UnreadableImageError, match=r"huge\.png: over the limit of 500 megapixels"):
        read_image(tmp_path / "huge.png")


def test_eval_transform_matches_torchvision():
    bicubic = transforms.InterpolationMode.BICUBIC
    reference = transforms.Compose([transforms.Resize(37, bicubic), transforms.CenterCrop(32)])
    for seed, size in enumerate(np.random.RandomState(0).randint(9, 140, (20, 2))):
        image = make_noisy_image((99, 99, 99), seed, size)
        np.testing.assert_array_equal(EvalTransform(37, 32)(image), reference(image))


def test_eval_transform_extreme_aspect_ratio():
    assert EvalTransform(256, 224)(Image.new("RGB", (1, 60_000))).shape == (224, 224, 3)


def test_cache_decodes_file_once(tmp_path):
    cache = ImageCache(EvalTransform(8, 8))
    path = save_image(Image.new("RGB", (9, 9), "red"), tmp_path / "a.bmp")
    assert cache.load([str(path)]) == cache.load([str(path)])
    assert cache.eval_images.count == 1


def test_cache_reloads_replaced_file(tmp_path):
    cache = ImageCache(EvalTransform(8, 8))
    path = save_image(Image.new("RGB", (9, 9), "red"), tmp_path / "a.bmp")
    cache.load([str(path)])
    save_image(Image.new("RGB", (9, 9), "blue"), tmp_path / "b.bmp").replace(path)
    (entry,) = cache.load([str(path)])
    assert cache.eval_images[entry.row][0, 0].tolist() == [0, 0, 255]


@pytest.fixture(scope="module")
def photo():
    """The pixels of a test photo, with the process configured as the command line does."""
    configure_process()
    return np.asarray(make_photo(0))


def test_read_image_heic(photo):
    pillow_heif.from_pillow(Image.fromarray(photo)).save("a.heic", quality=95, chroma=444)
    assert_decodes_to("a.heic", photo)


def test_read_image_jpeg_xl(photo):
    import imagecodecs

    Path("a.jxl").write_bytes(imagecodecs.jpegxl_encode(photo))
    assert_decodes_to("a.jxl", photo)


def test_read_image_large_icc_profile(photo):
    Image.fromarray(photo).save("a.png", icc_profile=bytes(3_000_000))
    assert_decodes_to("a.png", photo)


def test_read_image_corrupt_exif(photo):
    Image.fromarray(photo).save("a.png", exif=b"Exif\0\0junk")
    assert_decodes_to("a.png", photo)


def test_exif_rotation_with_malformed_tag(photo):
    # Orientation=6 (90 degrees), then an XResolution of type ASCII instead of RATIONAL.
    tags = struct.pack("<HHIHH", 0x112, 3, 1, 6, 0) + struct.pack("<HHI4s", 0x11A, 2, 2, b"9")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    Image.fromarray(np.rot90(photo)).save("a.jpg", exif=exif, quality=95, subsampling=0)
    assert_decodes_to("a.jpg", photo)


def make_tiff_writer(**options):
    return lambda path, pixels: tifffile.imwrite(f"{path}.tif", pixels, **options)


@pytest.mark.parametrize(
    ("encode", "write"),
    [
        (lambda x: x.astype(np.uint16) * 4, make_tiff_writer(compression="lzw")),
        (lambda x: x.astype(np.uint16) * 16, make_tiff_writer(bitspersample=12)),
        (lambda x: x.astype(np.int16) * 7 - 1000, make_tiff_writer()),
        (lambda x: x * 1e-6 - 3.0, make_tiff_writer()),
        (lambda x: x.astype(np.int32), make_tiff_writer()),
        (lambda x: 65535 - x.astype(np.uint16) * 257, make_tiff_writer(photometric="miniswhite")),
        (
            lambda x: np.stack([x] * 3).astype(np.uint16) * 4,
            make_tiff_writer(photometric="rgb", planarconfig="separate"),
        ),
        (
            lambda x: np.dstack([x] * 3).astype(np.uint16) * 4,
            lambda path, pixels: cv2.imwrite(f"{path}.png", pixels),
        ),
        (
            lambda x: np.where(
                np.arange(x.size).reshape(x.shape) == 0, 65535, 4 * x.astype(int)
            ).astype(np.uint16),
            make_tiff_writer(),
        ),
    ],
)
def test_value_range_estimated_from_train_split(encode, write):
    ramp = np.tile(np.linspace(0, 255, 64).round(), (48, 1)).astype(np.uint8)
    expected_pixels = {"train/a/0": ramp, "train/b/0": ramp // 2, "test/a/0": ramp // 4}
    for name, pixels in expected_pixels.items():
        Path("x", name).parent.mkdir(parents=True)
        write(f"x/{name}", encode(pixels))
    images = check_images(find_samples("x"), EvalTransform(size=(48, 64)))
    for entry in images.entries:
        actual = images.eval_transform.read(entry.path).astype(int)
        expected = expected_pixels[images.get_relative_path(entry.path)[:-4]][..., None]
        assert np.abs(actual - expected)[1:].max() <= 2


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((5, 8, 8), dict(photometric="minisblack"), "5 band"),
        ((8, 8, 4), dict(photometric="rgb", extrasamples=["unspecified"]), "4 band"),
        ((8, 8, 13), dict(photometric="minisblack", planarconfig="contig"), "13 band"),
    ],
)
def test_unsupported_tiff_layout_raises(shape, options, message):
    tifffile.imwrite("a.tif", np.zeros(shape, np.uint8), **options)
    with pytest.raises(UnreadableImageError, match=message):
        read_image("a.tif")


def test_value_range_distinguishes_bright_spots_from_hot_pixels():
    for index, spot_value in enumerate([1500, 3500] * 3):
        pixels = np.random.RandomState(index).normal(200, 10, (256, 256))
        pixels[40:45, 40:45], pixels[9, 9] = spot_value, 60_000
        save_image(Image.fromarray(pixels.astype(np.uint16)), Path(f"x/{spot_value}/{index}.tif"))
    images = check_images(find_samples("x"), EvalTransform(size=(32, 32)))
    assert 3500 <= images.eval_transform.values[1] <= 4095


def write_12_bit_image(path, pixels):
    if path.suffix == ".tif":
        tifffile.imwrite(path, pixels, bitspersample=12)
    elif path.suffix == ".ppm":
        path.write_bytes(b"P6 48 32 4095\n" + pixels.astype(">u2").tobytes())
    elif path.suffix == ".jxl":
        path.write_bytes(imagecodecs.jpegxl_encode(pixels, lossless=True, bitspersample=12))
    else:
        path.write_bytes(imagecodecs.jpeg2k_encode(pixels, reversible=True, bitspersample=12))


@pytest.mark.parametrize("suffix", ["tif", "ppm", "jxl", "jp2"])
def test_declared_bit_depth_sets_scale(tmp_path, suffix):
    write_12_bit_image(tmp_path / f"a.{suffix}", PIXELS.astype(np.uint16) * 16)
    assert_decodes_to(tmp_path / f"a.{suffix}", PIXELS)


@pytest.mark.parametrize("compression", ["jpeg2000", "jpegxl", "lerc", "png"])
def test_tiff_compression(tmp_path, compression):
    tifffile.imwrite(tmp_path / "a.tif", PIXELS, compression=compression)
    assert_decodes_to(tmp_path / "a.tif", PIXELS)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_premultiplied_alpha_is_applied_once(tmp_path, dtype):
    alpha = np.tile(np.linspace(0, 1, 48)[:, None], (32, 1, 1))
    pixels = np.dstack([PIXELS / 255 * alpha, alpha]) * np.iinfo(dtype).max
    tifffile.imwrite(tmp_path / "a.tif", pixels.astype(dtype), extrasamples=["assocalpha"])
    assert_decodes_to(tmp_path / "a.tif", PIXELS * alpha + 255 * (1 - alpha))
