import copy
import itertools

import pytest
import torch
from torch.nn import functional

from ipukeras.applications.yolo.blocks import BackboneCSP, Conv, NeckCSP, PyramidPooling, mish
from ipukeras.applications.yolo.network import Network
from ipukeras.compiler_core.kernels import channels_last
from tests.applications.yolo.networks import published_layout, settled


@pytest.fixture
def full_size():
    with torch.device("meta"):
        return Network()


def test_parameter_counts(full_size):
    assert sum(p.numel() for p in full_size.parameters()) == 70_834_012
    assert sum(p.numel() for p in full_size.optimize_for_inference().parameters()) == 70_794_268


def test_names_order_and_shapes_are_the_published_ones(full_size, shared_data):
    for name in ("yolov4-p5-keys-unfused.tsv", "yolov4-p5-keys.tsv"):
        rows = published_layout(shared_data, name)
        ours = [(k, v.shape) for k, v in full_size.state_dict().items() if "anchor" not in k]
        assert ours == [(row["key"], row["shape"]) for row in rows if "anchor" not in row["key"]]
        full_size.optimize_for_inference()


def test_wiring_follows_the_description():
    network, x = settled(Network(2, "nano")), torch.rand(1, 3, 64, 96)

    def conv(block, x):
        return functional.mish(block.bn(block.conv(x)))

    def layer(index, x):
        b = network.model[index]
        if isinstance(b, Conv):
            return conv(b, x)
        main = first = conv(b.cv1, x)
        if isinstance(b, PyramidPooling):
            main = conv(b.cv4, conv(b.cv3, main))
            pools = [functional.max_pool2d(main, k, 1, k // 2) for k in (5, 9, 13)]
            main = conv(b.cv6, conv(b.cv5, torch.cat([main, *pools], 1)))
            return conv(b.cv7, functional.mish(b.bn(torch.cat([main, b.cv2(x)], 1))))
        for m in b.m:
            main = conv(m.cv2, conv(m.cv1, main)) + (main if isinstance(b, BackboneCSP) else 0)
        if isinstance(b, NeckCSP):
            return conv(b.cv3, functional.mish(b.bn(torch.cat([main, b.cv2(first)], 1))))
        return conv(b.cv4, functional.mish(b.bn(torch.cat([b.cv3(main), b.cv2(x)], 1))))

    def doubled(x):
        return x.repeat_interleave(2, 2).repeat_interleave(2, 3)

    out = list(itertools.accumulate(range(12), lambda x, i: layer(i, x), initial=x))[1:]
    l16 = layer(16, torch.cat([layer(14, out[8]), doubled(layer(12, out[11]))], 1))
    l21 = layer(21, torch.cat([layer(19, out[6]), doubled(layer(17, l16))], 1))
    l25 = layer(25, torch.cat([layer(23, l21), l16], 1))
    l29 = layer(29, torch.cat([layer(27, l25), out[11]], 1))
    maps = [layer(22, l21), layer(26, l25), layer(30, l29)]
    for level, (rows, stride) in enumerate(zip(network(x), (8, 16, 32), strict=True)):
        s = network.model[31].m[level](maps[level])[0].sigmoid()
        expected = []
        for a, row, column in itertools.product(range(4), range(64 // stride), range(96 // stride)):
            v = s[7 * a : 7 * a + 7, row, column]
            centre = (2 * v[:2] - 0.5 + torch.tensor([column, row])) * stride
            expected.append(
                torch.cat([centre, (2 * v[2:4]) ** 2 * network.anchors[level, a], v[4:]])
            )
        torch.testing.assert_close(rows[0], torch.stack(expected), rtol=1e-4, atol=1e-4)
    wide = torch.randn(1, 256, 15, 15)  # Large enough to tell the three pools apart.
    torch.testing.assert_close(network.model[11](wide), layer(11, wide), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("norm", ["batch", "group"])
def test_fusion_keeps_the_outputs(norm):
    network, x = settled(Network(3, "nano", norm)), torch.rand(2, 3, 64, 64)
    fused = copy.deepcopy(network).optimize_for_inference().optimize_for_inference()
    assert fused.fused == (norm == "batch")
    torch.testing.assert_close(fused(x), network(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("norm", ["batch", "group"])
def test_a_black_picture_gives_a_new_network_ordinary_gradients(norm):
    network = Network(3, "nano", norm)
    targets = {"boxes": torch.zeros(1, 1, 4), "labels": torch.tensor([[-1]])}
    network(torch.zeros(1, 3, 64, 64), targets)["loss"]["objectness"].backward()
    assert max(weight.grad.abs().max() for weight in network.parameters()) < 1e4


def test_shapes_and_input_types():
    network, pixels = Network(3, "nano"), torch.randint(256, (2, 3, 64, 96), dtype=torch.uint8)
    shapes = network.output_shape((64, 96), batch_size=2)
    assert shapes == {"p3": (2, 4, 8, 12, 8), "p4": (2, 4, 4, 6, 8), "p5": (2, 4, 2, 3, 8)}
    assert [level.shape for level in network(pixels)] == list(shapes.values())
    torch.testing.assert_close(network(pixels), network(pixels / 255))
    with pytest.raises(ValueError, match=r"shape \(2, 3, 60, 96\).*multiples of 32"):
        network(pixels[:, :, :60])


def test_images_keep_their_channels_last_through_mish():
    blocks, x = (
        torch.nn.Sequential(Conv(16, 32, "batch", 3), Conv(32, 8, "batch")),
        torch.randn(2, 16, 32, 32),
    )
    plain = copy.deepcopy(blocks)
    with channels_last.from_entries([blocks[0].conv]):
        output = blocks(x)
        with torch._C.DisableTorchFunctionSubclass():
            assert output.is_contiguous(memory_format=torch.channels_last)
        output.square().mean().backward()
    plain(x).square().mean().backward()
    for ours, expected in zip(blocks.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, expected.grad)


def test_mish_and_its_gradient_are_torchs():
    x = torch.cat([torch.linspace(-30, 30, 2001), torch.tensor([-1e4, -100, 100, 1e4])])
    ours, exact = x.clone().requires_grad_(), x.double().requires_grad_()
    torch.testing.assert_close(mish(ours), functional.mish(exact).float(), rtol=2e-6, atol=1e-12)
    weights = torch.randn_like(x)
    (mish(ours) * weights).sum().backward()
    (functional.mish(exact) * weights).sum().backward()
    torch.testing.assert_close(ours.grad, exact.grad.float())
