import io
import os
import resource
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import load_golden, write_image_directory
from PIL import Image

from refimpl.common import papers
from refimpl.data import datasets, images
from refimpl.data.images import cache, decoding
from refimpl.data.images.layout import infer_domains, scan_directory
from refimpl.data.images.preprocessor import ImagePreprocessor, to_pil_images
from refimpl.data.preprocessing import load_preprocessor, preprocess_dataset


def decode(source, side):
    return ImagePreprocessor(side, []).decode_image(source)


def test_classes_are_numbered_by_name_over_all_domains(image_directory, tmp_path):
    data = images.read_directory(image_directory, 16)
    assert (data.domains, data.classes) == (("ink", "oil", "pencil"), ("cat", "dog", "owl"))
    assert torch.equal(data.x.float().mean((1, 2, 3)).div(100).floor().long(), data.y)
    moved = shutil.copytree(image_directory, tmp_path / "download" / "photos" / "images")
    for junk in (".git/a/b/c.png", "__MACOSX/ink/cat/0.png", "ink/cat/._0.png", "ink/cat/Thumbs.db", "list.txt"):
        (moved / junk).parent.mkdir(parents=True, exist_ok=True)
        (moved / junk).write_text("junk")
    (moved / "ink" / "owl").mkdir()
    (moved / "oil" / "owl" / "0.png").rename(moved / "oil" / "owl" / "0.PNG")
    assert images.read_directory(tmp_path / "download", 16).fingerprint == data.fingerprint


def test_cache_is_rebuilt_when_a_file_changes(image_directory):
    before = images.read_directory(image_directory, 16)
    Image.new("RGB", (9, 9), "red").save(image_directory / "ink" / "cat" / "0.png")
    after = images.read_directory(image_directory, 16)
    assert after.fingerprint != before.fingerprint and after.x[0, :, 0, 0].tolist() == [255, 0, 0]


def test_unreadable_and_truncated_images(image_directory, caplog):
    Image.fromarray(np.random.default_rng(0).integers(255, size=(64, 64, 3), dtype=np.uint8)).save(
        complete_file := io.BytesIO(), "JPEG"
    )
    (image_directory / "oil" / "owl" / "cut.jpg").write_bytes(complete_file.getvalue()[:-200])
    (image_directory / "ink" / "cat" / "0.png").write_bytes(b"")
    with pytest.raises(ValueError, match="ink/cat/0.png.*--skip-unreadable"):
        images.read_directory(image_directory, 16)
    data = images.read_directory(image_directory, 16, skip_unreadable=True)
    assert len(data.x) == 42 and "truncated images: 'oil/owl/cut.jpg'" in caplog.text
    assert data.x[:5].max() < 50 < data.x[5].min()


@pytest.mark.parametrize(
    ("mode", "colour", "kind", "expected"),
    [
        ("RGBA", (0, 0, 0, 0), "PNG", [255] * 3),
        ("L", 90, "WEBP", [90] * 3),
        ("I;16", 32896, "PNG", [128] * 3),
        ("CMYK", (0, 255, 255, 0), "TIFF", [255, 0, 0]),
        ("1", 1, "BMP", [255] * 3),
    ],
)
def test_any_pixel_format(mode, colour, kind, expected):
    Image.new(mode, (6, 3), colour).save(file := io.BytesIO(), kind)
    assert decode(file, 4)[:, 1, 1].tolist() == pytest.approx(expected, abs=1)


def encode_image(values, kind="TIFF"):
    Image.fromarray(values).save(file := io.BytesIO(), kind)
    return file


RAMP = np.linspace(0, 1, 32 * 32).reshape(32, 32)


@pytest.mark.parametrize("name", ["ten_bit.tif", "decibels.tif"])
def test_high_bit_depth_files_keep_their_contrast(name):
    path = Path(__file__).with_name("cases") / name
    pixels = decode(path, 64)
    assert np.ptp(pixels) > 250 and np.corrcoef(pixels[0].ravel(), np.asarray(Image.open(path)).ravel())[0, 1] > 0.999


@pytest.mark.parametrize(("white", "dtype"), [(1023, "u2"), (4095, ">u2"), (65535, "u2"), (1, "f4"), (255, "f4")])
def test_high_bit_depth_copy_decodes_like_the_8_bit_image(white, dtype):
    pixels_8_bit = (60 + 120 * RAMP).round()
    actual = decode(encode_image((pixels_8_bit * white / 255).astype(dtype)), 32)[0]
    assert np.abs(actual - pixels_8_bit).max() <= 1


@pytest.mark.parametrize(
    ("low", "high", "dtype", "outlier"),
    [
        (29000, 29400, "u2", 0),
        (0, 4095, "u2", 65535),
        (-1000, 3000, "i4", -32768),
        (1e-6, 2e-6, "f4", np.nan),
        (200, 1000, "f4", -9999),
        (-30, -5, "f4", -np.inf),
        (0, 1e7, "f4", 3e38),
    ],
)
def test_other_ranges_are_stretched_despite_outlier_pixels(low, high, dtype, outlier):
    values = (low + (high - low) * RAMP).astype(dtype)
    values[10:13] = outlier
    actual = decode(encode_image(values), 32)[0]
    assert actual[0, 0] < 55 and actual[-1, -1] > 245 and (np.diff(actual[13:, 0].astype(int)) > 0).all()


def encode_16_bit_colour_tiff(values, order, compressed):
    """Pillow cannot write 16-bit colours."""
    body = values.astype(f"{order}u2").tobytes()
    body = zlib.compress(body) if compressed else body
    tags = {256: 32, 257: 32, 258: 16, 259: 8 if compressed else 1, 262: 2, 273: 8, 277: 3, 278: 32, 279: len(body)}
    head = struct.pack(f"{order}2sHI", b"II" if order == "<" else b"MM", 42, 8 + len(body))
    entries = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    return io.BytesIO(head + body + struct.pack(f"{order}H", len(tags)) + entries + bytes(4))


@pytest.mark.parametrize("white", [1023, 4095, 65535])
@pytest.mark.parametrize(("order", "compressed"), [("<", False), (">", False), ("<", True), (">", True)])
def test_16_bit_colour(white, order, compressed):
    pixels_8_bit = np.stack([RAMP, RAMP.T, RAMP / 4], 2) * 250
    actual = decode(encode_16_bit_colour_tiff(pixels_8_bit * white / 255, order, compressed), 32)
    assert np.abs(actual.transpose(1, 2, 0) - pixels_8_bit).max() <= 1


def test_decoder_version_changes_only_high_bit_depth_fingerprints(image_directory, tmp_path, monkeypatch):
    deep = shutil.copytree(image_directory, tmp_path / "deep")
    (deep / "ink/cat/00.tif").write_bytes(encode_image((1023 * RAMP).astype("u2")).getvalue())
    with monkeypatch.context() as patch:
        patch.setattr(cache, "DECODER_VERSION", 0)
        patch.setattr(decoding, "quantize_samples", lambda values, _: (values / 257).astype("u1"))
        before = [images.read_directory(root, 16) for root in (image_directory, deep)]
    after = [images.read_directory(root, 16) for root in (image_directory, deep)]
    assert before[1].x[1].max() < 5 and after[1].x[1].max() > 240
    assert [a.fingerprint == b.fingerprint for a, b in zip(before, after, strict=True)] == [True, False]


def test_full_disk_raises_and_leaves_no_file(image_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("REFIMPL_CACHE", str(tmp_path / "cache"))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(ValueError, match=r"cannot write .*cache/images/\w+\.npy.*REFIMPL_CACHE"):
            images.read_directory(image_directory, 16)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path.suffix for path in (tmp_path / "cache/images").iterdir()} <= {".lock"}
    assert len(images.read_directory(image_directory, 16).x) == 42


def test_pil_images_are_read_like_their_files(tmp_path):
    exif, files = Image.Exif(), [tmp_path / "turned.png", tmp_path / "deep.tif"]
    exif[0x0112] = 6
    Image.fromarray((255 * RAMP).astype("u1")).convert("LA").save(files[0], exif=exif)
    Image.fromarray((-RAMP).astype("f4")).save(files[1])
    lazy = ImagePreprocessor(8, []).rows(tmp_path)[1]
    with Image.open(files[1]) as deep, Image.open(files[0]) as rotated:
        in_memory = ImagePreprocessor(8, []).rows([deep, rotated])[1]
        assert torch.equal(lazy[torch.arange(2)], in_memory[torch.arange(2)])
        assert rotated.mode == "LA"


def test_arrays_and_tensors_become_images():
    x = torch.randint(256, (2, 3, 6, 7), dtype=torch.uint8)
    last = x.permute(0, 2, 3, 1).numpy()
    for form in (x, (x / 255).requires_grad_(), last, last / 255, list(x), list(map(Image.fromarray, last))):
        assert np.array_equal(np.stack(to_pil_images(form)), last)
    assert [image.size for image in to_pil_images(x[0]) + to_pil_images(x[:, :1])] == [(7, 6)] * 3
    for invalid in (x.float(), x / 255 - 0.5, x.long(), x[0, 0], x[:, :2], x * torch.nan, "cat", {}):
        with pytest.raises((ValueError, TypeError), match="image|pixels"):
            to_pil_images(invalid)


def create_files(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return [root / name for name in names]


@pytest.mark.parametrize(
    "layout",  # directory=domain:class
    [
        "a/full=a:full a/train=a:train b/full=b:full b/train=b:train",
        "a/bus=a:bus a/train=a:train b/train=b:train c=c:",
        "a/full/images=a:full a/train/images=a:train b/empty/images=b:empty",
        "a/images/bus=a:bus a/images/train=a:train b/images=b:",
        "a/train/bus=a:bus a/train/train=a:train a/valid/train=a:train a/test=a: b/Validation/bus=b:bus",
        "a/train/cat=a:cat a/val/dog=a:dog b/test=b: c/test/images=c: d/unlabeled=d:",
        "a/cat/train=a:cat a/cat/test=a:cat b/dog/train=b:dog",
        "train/a/cat=a:cat valid/a/dog=a:dog train/b/cat=b:cat test/c=c:",
        "x/y/train/a/cat=a:cat x/y/test/b/dog=b:dog",
        "train/cat=train:cat valid/dog=valid:dog test=test:",
        "a/cat=a:cat a/Unlabelled=a: b/control=b:control b/test=b:test",
        "0/0=0:0 0/1=0:1 1/1=1:1 2=2:",
        "a/train/0=a:0 a/crossval/1=a:1 a/full/0 a/full/1 b/test/0=b:0",
        "a/cat=a:cat a/cat/@eaDir/x lost+found/x b/dog=b:dog",
    ],
)
def test_layouts(layout, tmp_path):
    expected = {f"{name}/0.png": assignment for name, _, assignment in (word.partition("=") for word in layout.split())}
    create_files(tmp_path, expected)
    entries = scan_directory(tmp_path)
    actual = {entry.path: f"{entry.domain}:{entry.label or ''}" for entry in entries}
    assert actual == {path: assignment for path, assignment in expected.items() if assignment}
    domains = [entry.domain for entry in entries]
    assert infer_domains(tmp_path, [tmp_path / path for path in actual], sorted(set(domains))) == domains


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ("a/train/0.png a/valid/0.png b/train/0.png", "a/train is a class"),
        ("a/cat/0.png b/test/0.png", "b/test is a class"),
        ("a/train/bus/0.png a/train/train/0.png b/train/0.png", "b/train is a class"),
        ("a/bus/0.png a/train/steam/0.png b/bus/0.png", "unevenly"),
        ("a/train/cat/0.png a/test1/0.png b/train/cat/0.png", "unevenly"),
        ("a/empty/0.png a/full/day/0.png b/empty/0.png", "too deeply"),
        ("train/a/cat/0.png train/b/cat/0.png test/0.png", "test/0.png.*no domain's directory"),
        ("a/cat/0.png b/cat/0.czi", "domain 'b'.*no image"),
        ("a/cat/0.png a/dog/0.npy", "a/dog holds '0.npy'"),
    ],
)
def test_ambiguous_layouts_raise(files, message, tmp_path):
    create_files(tmp_path, files.split())
    with pytest.raises(ValueError, match=message):
        scan_directory(tmp_path)


def test_unreadable_class_or_domain_raises(image_directory, monkeypatch):
    def assert_raises(message, **options):
        with pytest.raises(ValueError, match=message):
            images.read_directory(image_directory, 16, **options)

    create_files(
        image_directory, ["ink/cat/0.HEIC", "splits/train.txt", "ink/labels/0.txt"]
    )  # beside its converted copy; notes
    assert len(images.read_directory(image_directory, 16).x) == 42
    for name, expected_name in [("phone/cat/1.HEIC", "domain 'phone'"), ("ink/bee/1.heic", "class 'bee'")]:
        create_files(image_directory, [name])
        assert_raises(f"cannot decode '{name}'")
        assert_raises(f"no image of {expected_name}", skip_unreadable=True)
        shutil.rmtree(image_directory / name.replace("/cat/", "/").rpartition("/")[0])
    for name, target, message in [
        ("chalk", "gone", "chalk is a dead link"),
        ("ink/001.bee", "gone", "001.bee is a dead link"),
        ("ink/cat/9.png", "gone", "cannot decode 'ink/cat/9.png'"),
        ("ink/cat/again", "../..", "again is a link to a directory that contains it"),
    ]:
        (image_directory / name).symlink_to(target)
        assert_raises(message)
        (image_directory / name).unlink()

    def deny_access(path, scandir=os.scandir):  # permissions would not stop root
        if str(path).endswith("oil/owl"):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", deny_access)
        assert_raises("cannot read the directory .*oil/owl: Permission denied")


@pytest.mark.parametrize("top", ["data", "2"])
def test_numbered_domains_and_classes_are_distinguished(top, tmp_path, monkeypatch):
    root, known_domains = tmp_path / top, ["0", "1", "2"]
    paths = create_files(root, ["0/1/a.png", "1/0/a.png", "1/train/2/a.png", "7/1/a.png", "0/a.png", "x/1/a.png"])
    assert infer_domains(root, paths, known_domains) == ["0", "1", "1", None, "0", None]
    for start in (root / "1", root / "1/0", paths[1]):
        assert infer_domains(start, [paths[1]], known_domains) == ["1"]
    assert infer_domains(root / "7", [paths[3]], known_domains) == [None]
    monkeypatch.chdir(root / "1/0")
    assert infer_domains(Path("."), [Path("a.png")], known_domains) == ["1"]


def test_domains_are_inferred_from_other_directories(tmp_path):
    paths = create_files(
        tmp_path / "oil/new", ["june/ink/a.png", "CALTECH/cat/a.png", "ink/cat/day/a.png", "x/y/a.png"]
    )
    actual = infer_domains(tmp_path / "oil/new", paths, ["ink", "oil", "Caltech101"])
    assert actual == ["ink", "Caltech101", "ink", None]
    paths = create_files(tmp_path, ["photo/sketch/a.png", "data/A/B/a.png", "data/B/A/a.png"])
    assert infer_domains(tmp_path / "photo", paths[:1], ["photo", "sketch"]) == ["sketch"]
    assert infer_domains(tmp_path / "data/A", paths[1:2], ["A", "B"]) == ["A"]


def test_exif_rotation():
    exif, image = Image.Exif(), Image.fromarray(np.repeat([[0] * 8 + [255] * 8], 8, 0).astype(np.uint8))
    exif[0x0112] = 6
    image.save(file := io.BytesIO(), "JPEG", exif=exif)
    pixels = decode(file, 4)
    assert decoding.load_image(file, 16).image.size == (8, 16)
    assert pixels[0, 0].max() < 20 and pixels[0, -1].min() > 235


@pytest.mark.parametrize(
    "entry",
    [
        struct.pack("<HHI4s", 0x011A, 2, 3, b"72"),  # XResolution as text
        struct.pack("<HHI4s", 0x0128, 2, 2, b"x"),  # ResolutionUnit as text
        struct.pack("<HHII", 0x8825, 4, 1, 1 << 30),  # a GPS block past the end
        struct.pack("<HHIf", 0x0131, 11, 1, 1.5),  # Software as a float
    ],
)
def test_mistyped_exif_tag_does_not_prevent_rotation(entry):
    orientation = struct.pack("<HHII", 0x0112, 3, 1, 6)
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + entry + bytes(4)
    Image.new("RGB", (16, 8)).save(file := io.BytesIO(), "JPEG", exif=exif)
    assert decoding.load_image(file, 16).image.size == (8, 16)


def test_pixel_limit_replaces_that_of_pillow(image_directory, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert len(images.read_directory(image_directory, 16).x) == 42
    assert Image.MAX_IMAGE_PIXELS == 10 and decoding.MAX_PIXEL_COUNT > 200_000_000
    monkeypatch.setattr(decoding, "MAX_PIXEL_COUNT", 1000)
    Image.new("L", (50, 30)).save(image_directory / "ink/cat/large.png")
    with pytest.raises(ValueError, match=r"large.png' \(50 x 30 pixels; the limit is 1,000"):
        images.read_directory(image_directory, 16)


@pytest.mark.parametrize(
    ("dtype", "dim", "bright"), [("u2", 200, 4000), ("u2", 900, 50000), ("f4", 0.01, 0.9), ("f4", -40, -3)]
)
def test_one_scale_serves_all_high_bit_depth_images(dtype, dim, bright, tmp_path):
    for name, level in [("a/dim", dim), ("a/bright", bright), ("b/dim", dim)]:
        samples = (level + 0.02 * (bright - dim) * RAMP).astype(dtype)
        create_files(tmp_path, [f"{name}/0.tif"])[0].write_bytes(encode_image(samples).getvalue())
    for _ in range(2):  # decoded, then cached
        data = images.read_directory(tmp_path, 16)
        assert data.x[0].min() > 190 and data.x[1:].max() < 20
    preprocessor = load_preprocessor(preprocess_dataset(data, [0])[1].to_dict())
    assert torch.equal(preprocessor.rows(tmp_path / "b")[1][torch.tensor([0])][0], data.x[2])
    with pytest.warns(UserWarning, match="outside the training range"):
        preprocessor.decode_image(encode_image(np.full((4, 4), 1e6, "f4")))


def write_multi_page_tiff(path):
    first, *others = (Image.new("L", (20, 20), value) for value in (50, 220, 90))
    first.save(path, save_all=True, append_images=others)


def write_four_band_tiff(path, low, high, mode="RGBA"):
    band = np.random.default_rng(0).integers(low, high + 1, (20, 20, 1))
    pixels = np.dstack([np.full((20, 20, 3), 70), band]).astype(np.uint8)
    Image.frombytes(mode, (20, 20), pixels.tobytes()).save(path)


@pytest.mark.parametrize(
    ("write_image", "message"),
    [
        (write_multi_page_tiff, "3 pages"),
        (lambda path: write_four_band_tiff(path, 0, 1), "band 4 is tagged as alpha"),
        (lambda path: write_four_band_tiff(path, 200, 255), "band 4 is tagged as alpha"),
        (lambda path: write_four_band_tiff(path, 0, 255, "RGBX"), "4 bands"),
    ],
)
def test_tiff_content_that_rgb_cannot_hold_raises(write_image, message, image_directory):
    write_image(path := image_directory / "ink/cat/odd.tif")
    with pytest.raises(ValueError, match=f"ink/cat/odd.tif.*{message}"):
        images.read_directory(image_directory, 16)
    with pytest.raises(ValueError, match=f"odd.tif.*{message}"):
        ImagePreprocessor(8, []).rows(path)[1][torch.tensor([0])]


def test_tiff_with_transparency_mask_or_thumbnail_is_read():
    pixels = np.full((8, 8, 4), 255 * (np.arange(8) < 4)[:, None, None], np.uint8)
    pixels[..., :3] = 70
    assert decode(encode_image(pixels), 8)[0, [0, -1], 0].tolist() == [70, 255]
    thumbnail = Image.new("L", (2, 2))
    Image.new("L", (8, 8), 50).save(
        file := io.BytesIO(), "TIFF", save_all=True, append_images=[thumbnail], tiffinfo={254: 1}
    )
    assert (decode(file, 8) == 50).all()


def test_layout_error_shows_expected_layout(image_directory):
    (image_directory / "chalk").mkdir()
    for root, actual in [
        (image_directory / "missing", "not a directory"),
        (image_directory / "ink", "cat/0.png"),
        (image_directory, "'chalk'.*no image"),
    ]:
        with pytest.raises(ValueError, match=f"{actual}.*<domain>/<class>/<image>"):
            images.read_directory(root, 16)


@pytest.mark.parametrize(
    ("name", "top", "domains"),
    [
        ("pacs", "kfold", ["art_painting", "cartoon", "photo", "sketch"]),
        ("pacs", "pacs/images", ["art_painting", "cartoon", "photo", "sketch"]),
        ("vlcs", "VLCS", ["Caltech101", "LabelMe", "SUN09", "VOC2007"]),
        ("vlcs", "VLCS", ["CALTECH/train", "CALTECH/test", "LABELME/train", "PASCAL/crossval", "SUN/train"]),
        ("officehome", "OfficeHomeDataset_10072016", ["Art", "Clipart", "Product", "Real World"]),
        ("officehome", "office_home", ["art", "clipart", "product", "real_world"]),
    ],
)
def test_benchmarks_are_identified_in_each_published_layout(name, top, domains, tmp_path):
    classes = [f"c{c}" for c in range(papers.IMAGES[name].class_count)]
    write_image_directory(tmp_path / top, dict.fromkeys(domains, classes), images_per_class=1)
    data = datasets.load_dataset(name, tmp_path, 16)
    assert (data.benchmark, data.domains, len(data.classes)) == (
        name,
        tuple(papers.IMAGES[name].domains),
        len(classes),
    )


@pytest.mark.parametrize("name", ["pacs", "vlcs", "officehome"])
@pytest.mark.parametrize("split", ["low", "high"])
def test_class_splits_match_the_authors(name, split):
    present = load_golden(f"splits/{name}_{split}/").present
    for target in range(4):
        expected = [present[target, d].nonzero().flatten().tolist() for d in range(4) if d != target]
        assert papers.get_source_classes(name, split, target) == expected


def test_cub_dt_from_the_public_layout(tmp_path):
    root, numbers = tmp_path / "CUB_200_2011", [1, *papers.CUB_SPECIES]
    write_image_directory(root, {"images": [f"{number:03}.Bird" for number in numbers]}, images_per_class=2)
    rows = list(enumerate(((number, i) for number in numbers for i in range(2)), 1))
    (root / "images.txt").write_text("".join(f"{k} {number:03}.Bird/{i}.png\n" for k, (number, i) in rows))
    (root / "image_class_labels.txt").write_text("".join(f"{k} {number}\n" for k, (number, _) in rows))
    (root / "attributes").mkdir()
    lines = (f"{k} 35 1 3 9.1\n{k} 36 {i} 4 0  1.5\n" for k, (_, i) in rows)
    (root / "attributes" / "image_attribute_labels.txt").write_text("".join(lines))
    data = datasets.load_dataset("cub-dt-images", tmp_path, 16)
    assert data.y.tolist() == [0, 1] * 18 and data.domains[data.sources[0]] == "Least_Auklet"
