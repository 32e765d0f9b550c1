import types

import pytest

from magellax.models.device import Device

GIGABYTE = 10**9
GPU = Device("gpu", 61 * GIGABYTE, bfloat16=True, cudnn=True)


def gpu(capability, version="PJRT C API\ncuda 13000"):
    client = types.SimpleNamespace(platform_version=version)
    stats = {"bytes_limit": 61 * GIGABYTE}
    return types.SimpleNamespace(
        platform="gpu", client=client, compute_capability=capability, memory_stats=lambda: stats
    )


def test_bfloat16_and_cudnn_need_a_card_that_has_them():
    assert Device.of(gpu("9.0")) == Device.of(gpu("12.0")) == GPU
    assert Device.of(gpu("7.5")).dtype("auto") == "float32"
    assert Device.of(gpu("gfx942", "rocm 60300")).attention("bfloat16", 64) == "xla"


@pytest.mark.parametrize(
    ("device", "dtype", "head_width", "kernel"),
    [(GPU, "bfloat16", 64, "cudnn"), (GPU, "float32", 64, "plain"), (GPU, "bfloat16", 100, "xla")],
)
def test_the_attention_kernel(device, dtype, head_width, kernel):
    assert device.attention(dtype, head_width) == kernel
    assert Device().attention(dtype, head_width) == "plain"


def test_the_micro_batch_follows_the_memory_that_the_weights_leave():
    def sizes(device, frozen, **changes):
        state = {"tokens": 20, "pretrained": True, "flops": 1e9, "activation_bytes": 0.08 * GIGABYTE} | changes
        return device.micro_batch(frozen_bytes=frozen * GIGABYTE, **state)

    assert sizes(GPU, 1) == (256, 1024)  # two fifths of 60 GB hold 300 states
    assert sizes(GPU, 55) == (16, 64)
    assert sizes(GPU, 70) == (1, 1)
    assert sizes(GPU, 1, flops=2**39) == (64, 64)
    assert sizes(Device(), 1, activation_bytes=1.6 * GIGABYTE) == (1, 4)
    assert sizes(Device(), 1) == sizes(Device(), 1, pretrained=False, tokens=100) == (32, 32)
    assert sizes(Device(), 1, pretrained=False, activation_bytes=0) == (256, 256)


def test_completions_are_halved_until_they_fit():
    def held(count):
        return (2 + count) * GIGABYTE

    assert [GPU.completions(held, frozen * GIGABYTE) for frozen in (1, 50, 70)] == [16, 2, 1]
    assert GPU.completions(held, GIGABYTE, sampling=True) == 32
    assert [Device().completions(one, 0) for one in (held, lambda count: count)] == [1, 32]
