"""Image augmentation, against torchvision."""

import itertools

import pytest
import torch
import torch.nn.functional as F
import torchvision.transforms.functional as TF
from helpers import assert_close

from refimpl.training import augment


def sample_inputs(count, side):
    pixels = torch.randint(256, (count, 3, side, side), dtype=torch.uint8)
    return pixels, augment.sample_augmentation(0.5 + torch.rand(count), torch.Generator().manual_seed(0))


def test_color_jitter_matches_torchvision_in_every_order():
    pixels, augmentation = sample_inputs(24, 9)
    augmentation = augmentation._replace(
        boxes=torch.tensor([[0.0, 0.0], [1.0, 1.0]]).expand(24, 2, 2),
        is_flipped=torch.zeros(24, dtype=torch.bool),
        order=torch.tensor(list(itertools.permutations(range(4)))),
        is_grayscale=torch.arange(24) % 5 == 0,
    )
    operations = (TF.adjust_brightness, TF.adjust_contrast, TF.adjust_saturation, TF.adjust_hue)
    for index, actual in enumerate(augment.apply_augmentation(pixels, augmentation, 9)):
        amounts = [*augmentation.factors[index].tolist(), float(augmentation.hue_shift[index])]
        expected = pixels[index] / 255
        for operation in augmentation.order[index]:
            expected = operations[operation](expected, amounts[operation])
        if augmentation.is_grayscale[index]:
            expected = TF.rgb_to_grayscale(expected, 3)
        assert_close(actual, expected)


@pytest.mark.parametrize(("side", "size"), [(20, 12), (20, 32), (80, 70), (80, 16), (70, 96)])
@pytest.mark.parametrize("is_flipped", [False, True])
def test_crop_matches_torchvision(side, size, is_flipped):
    pixels, augmentation = sample_inputs(1, side)
    top, left, height, width = 2, 4, side - 3, side - 4
    augmentation = augmentation._replace(
        boxes=torch.tensor([[[top, left], [height, width]]]) / side,
        is_flipped=torch.tensor([is_flipped]),
        factors=torch.ones(1, 3),
        hue_shift=torch.zeros(1),
        is_grayscale=torch.tensor([False]),
    )
    expected = TF.resized_crop(pixels / 255, top, left, height, width, [size, size], antialias=True)
    assert_close(augment.apply_augmentation(pixels, augmentation, size), expected.flip(-1) if is_flipped else expected)


def test_crop_boxes_lie_inside_the_image_and_keep_70_percent():
    start, extent = augment.sample_augmentation(torch.ones(500), torch.Generator()).boxes.unbind(1)
    assert start.min() >= 0
    assert (start + extent).max() <= 1
    assert 0.699 < extent.prod(1).min() < 0.71


def test_cpu_chunks_do_not_change_the_result(monkeypatch):
    pixels, augmentation = sample_inputs(7, 10)
    expected = augment.apply_augmentation(pixels, augmentation, 8)
    monkeypatch.setattr(augment, "CPU_CHUNK_PIXELS", 3 * 8 * 8)
    assert_close(augment.apply_augmentation(pixels, augmentation, 8), expected, 1e-6)


def test_transform_compiles_to_one_graph():
    pixels, augmentation = sample_inputs(2, 70)
    parameters = augment.pack_parameters(augmentation)
    compiled = torch.compile(augment.transform_images, fullgraph=True, backend="eager")
    assert_close(compiled(pixels, parameters, 64), augment.transform_images(pixels, parameters, 64), 1e-6)


def test_failed_compilation_falls_back_once(monkeypatch, caplog):
    def fail(*_):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(torch, "compile", lambda *_, **__: fail)
    function = augment.CompiledFunction(torch.neg)
    assert [int(function(torch.tensor(value))) for value in (1, 2)] == [-1, -2]
    assert caplog.text.count("no compiler") == 1


def test_random_filter_matches_a_dense_convolution():
    images = torch.rand(3, 3, 8, 8)
    generator = torch.Generator().manual_seed(0)
    torch.rand(3, generator=generator)  # the selection
    kernels = torch.randn(3, 3, 3, 3, 3, generator=generator)
    weights = torch.rand(3, generator=generator)
    actual = augment.stylize_images(images.clone(), 1.0, 0.0, generator.manual_seed(0))
    for image, kernel, weight, result in zip(images, kernels, weights, actual, strict=True):
        filtered = F.conv2d(F.pad(image, [1] * 4, "replicate"), kernel)
        filtered = filtered - filtered.mean((1, 2), keepdim=True)
        filtered = filtered * image.std() / filtered.std() + image.mean((1, 2), keepdim=True)
        assert_close(result, image.lerp(filtered, weight).clamp(0, 1))


def test_outline_is_dark_only_at_edges():
    images = torch.zeros(2, 3, 6, 6)
    images[..., 3:] = 0.5
    actual = augment.stylize_images(images, 0.0, 1.0, torch.Generator())
    assert_close(actual, torch.tensor([1.0, 1, 0, 0, 1, 1]).expand(2, 3, 6, 6), 1e-5)


@pytest.mark.cuda
@pytest.mark.parametrize(("count", "side", "size"), [(8, 20, 16), (96, 227, 224)])
def test_cuda_gives_the_cpu_batch_without_synchronizing(count, side, size, caplog):
    def sample_batch(pixels):
        generator = torch.Generator().manual_seed(0)
        return augment.stylize_images(augment.augment_images(pixels, aspect, size, generator), 0.5, 0.2, generator)

    pixels = torch.randint(256, (count, 3, side, side), dtype=torch.uint8)
    aspect = torch.ones(count)
    cuda_pixels = pixels.cuda()
    sample_batch(cuda_pixels)  # compiles
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = sample_batch(cuda_pixels)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(actual, sample_batch(pixels), 1e-3)
    assert "without torch.compile" not in caplog.text
