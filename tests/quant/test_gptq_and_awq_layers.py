"""Layers from the tensors of GPTQ and AWQ checkpoints. Literal words come first: a round trip hides shared mistakes."""

import pytest
import torch
from quant_reference import assert_multiplies_exactly, checkpoint, gptq_layer, integers, on, words

from tile_dsl import TileError
from tile_ops.nn import QuantLinear
from tile_ops.ops.machine import machine_for
from tile_ops.ops.quant import tiling
from tile_ops.quant.tiles import Layout

COUNTING = torch.arange(8.0)


def literal(kind, device, qweight, qzeros, scales=None, g_idx=None, **options):
    """The weight of a layer of eight outputs, which multiplying and `dequantize` must agree on."""
    scales = torch.tensor(scales or [[1.0] * 8], dtype=torch.float16)
    tensors = {"qweight": words(qweight), "qzeros": words(qzeros), "scales": scales}
    if g_idx:
        tensors["g_idx"] = words(g_idx)
    layer = getattr(QuantLinear, f"from_{kind}")(**on(device, tensors), **options)
    identity = torch.eye(layer.in_features, dtype=torch.float16, device=device)
    assert torch.equal(layer(identity).T, layer.dequantize())
    return layer.dequantize().float().cpu()


def test_gptq_words_count_along_the_inputs(device):
    weight = literal("gptq", device, [[0x76543210] * 7 + [0xFFFFFFFF]], [[0x76543210]], version=2)
    assert torch.equal(weight[:7], COUNTING - COUNTING[:7, None])
    assert weight[7].tolist() == [15 - 7] * 8


def test_awq_words_interleave_the_outputs_and_so_do_their_zeros(device):
    qweight = [[0x75316420], [0xFFFFFFFF]] + [[0]] * 6
    assert literal("awq", device, qweight, [[0]]).T[:2].tolist() == [COUNTING.tolist(), [15] * 8]
    assert torch.equal(literal("awq", device, qweight, [[0x75316420]])[:, 2], -COUNTING)


def test_version_1_stores_each_zero_less_one(device):
    for version, zero in ((1, 8), (2, 7)):
        weight = literal("gptq", device, [[0x76543210] * 8], [[0x77777777]], version=version)
        assert torch.equal(weight, (COUNTING - zero).expand(8, 8))


def test_a_zero_of_0_in_version_1_leaves_its_neighbours_whole(device):
    """GPTQModel takes 0x11111111 from the word of zeros, 0x00350806 here, so a field of 0 borrows from the next."""
    assert literal("gptq", device, [[0] * 8], [[0xEF23F6F5]])[:, 0].neg().tolist() == [6, 0, 8, 0, 5, 3, 0, 0]


def test_zeros_that_autogptq_overwrote_are_refused(device):
    """It stores 6, 5, 0, 3, 5, 3, 9, 9 as 0xFFFFFF45. Only after a word's last zero is nothing lost."""
    for bits, qzeros in ((4, [[0xFFFFFF45]]), (4, [[0xFF777777]]), (8, [[0x7F7F7F7F, 0xFFFF7F7F]])):
        with pytest.raises(TileError, match="`qzeros` holds a zero point of 0"):
            literal("gptq", device, [[0] * 8], qzeros, bits=bits)
    assert literal("gptq", device, [[0] * 8], [[0xF7777745]])[:, 0].neg().tolist() == [6, 5, 8, 8, 8, 8, 8, 0]


def test_symmetric_zeros_of_the_other_version_are_refused(device):
    with pytest.raises(TileError, match="`qzeros` is stored as 8(?s:.*)version=2"):
        literal("gptq", device, [[0] * 8], [[0x88888888]])
    assert literal("gptq", device, [[0] * 8], [[0x88888888]], version=2).unique().tolist() == [-8]


def test_eight_bit_words(device):
    weight = literal("gptq", device, [[0xFF800100] * 8], [[0x03020100, 0xFE7F7F7F]], bits=8)
    zeros = torch.tensor([1, 2, 3, 4, 128, 128, 128, 255])
    assert torch.equal(weight, torch.tensor([0.0, 1, 128, 255]) - zeros[:, None])


def test_words_that_auto_round_wrote(device):
    """The corners of layers that auto-round 0.16.1 saved, and the weights that its own readers give for them."""
    qweight = [[0x9573AAF7, 0xABF79B36, 0xE072AE38, 0x463349E6, 0x2A76967A, 0x45497469, 0x678B76A6, 0xE784768A]]
    scales = [[0.03418, 0.02954, 0.03223, -0.02661, -0.03394, -0.02661, 0.04517, 0.03564]]
    expected = [
        [-0.03418, -0.05908, 0.0, 0.05322, -0.06787, -0.02661, -0.09033, 0.07129],
        [0.03418, 0.05908, 0.19336, 0.10645, 0.20361, 0.10645, -0.09033, 0.21387],
    ]
    weight = literal("gptq", device, qweight, [[0x77777777]], scales)
    torch.testing.assert_close(weight.T[[0, 7]], torch.tensor(expected), rtol=0, atol=1e-5)

    scales = [[0.03467, 0.02991, 0.03040, 0.02319, 0.03369, 0.02026, 0.04370, 0.02502]]
    expected = [
        [-0.03467, -0.05981, 0.0, 0.04639, -0.06738, -0.02026, -0.08740, 0.07507],
        [0.24268, -0.14954, -0.15198, -0.16235, 0.03369, 0.04053, 0.08740, 0.0],
    ]
    weight = literal("awq", device, [[0x96966587], [0x6903A83F]] * 4, [[0x67788788]], scales)
    torch.testing.assert_close(weight.T[:2], torch.tensor(expected), rtol=0, atol=1e-5)


def test_words_that_gptqmodel_wrote_in_activation_order(device):
    """A corner of a layer that GPTQModel 7.6.0 saved, and the weights that it reads there in bfloat16."""
    qweight = [[0x9564ACF7, 0xADF89D36, 0xF063AF08, 0xC9DDB509, 0xF5997A96, 0xBCA68C75, 0x668E74A6, 0xF794768A]]
    scales = [
        [0.03464, 0.02995, 0.02396, 0.02533, 0.02884, 0.02409, 0.04361, 0.03183],
        [0.02493, 0.02448, 0.02969, 0.02312, 0.03287, 0.02109, 0.02005, 0.03430],
    ]
    expected = [
        [-0.03467, 0.24219, 0.04980, 0.06934, -0.14941, -0.06934, -0.12451, 0.03467],
        [0.06348, 0.0, -0.06836, -0.03174, -0.13672, 0.03174, -0.03418, 0.22266],
    ]
    weight = literal("gptq", device, qweight, [[0x77576677], [0x77766889]], scales, [0, 0, 1, 0, 1, 0, 1, 0])
    torch.testing.assert_close(weight[[0, 7]], torch.tensor(expected), rtol=2**-7, atol=0)


def test_activation_order_whole_and_split_along_the_inputs(device):
    tensors, weight = checkpoint(512, 48, shuffled=True)
    for first, last in ((0, 512), (0, 256), (256, 512)):
        part = {**tensors, "qweight": tensors["qweight"][first // 8 : last // 8], "g_idx": tensors["g_idx"][first:last]}
        layer = QuantLinear.from_gptq(**on(device, part))
        assert_multiplies_exactly(layer, weight[:, first:last], device)
        assert torch.equal(layer.dequantize().cpu(), weight[:, first:last].half())


def test_a_split_may_leave_groups_without_columns(device):
    tensors, weight = checkpoint(512, 48)
    part = {**tensors, "qweight": tensors["qweight"][24:48], "g_idx": tensors["g_idx"][192:384].long()}
    layer, reloaded = QuantLinear.from_gptq(**on(device, part)), QuantLinear(192, 48, False, device=device)
    reloaded.load_state_dict(layer.state_dict())
    assert_multiplies_exactly(reloaded, weight[:, 192:384], device)


@pytest.mark.parametrize(
    ("kind", "inputs", "group_size"), [("gptq", 10944, 128), ("gptq", 7392, 32), ("gptq", 7392, -1), ("awq", 7392, 128)]
)
def test_ragged_sizes_and_a_short_last_group(device, kind, inputs, group_size):
    tensors, weight = checkpoint(inputs, 48, group_size, kind=kind)
    without_order = {name: tensor for name, tensor in tensors.items() if name != "g_idx"}
    for given in (tensors, without_order):
        layer = getattr(QuantLinear, f"from_{kind}")(**on(device, given))
        assert layer.group_size == group_size and "g_idx" not in layer.state_dict()
    assert_multiplies_exactly(layer, weight, device)


def test_float16_scales_serve_bfloat16_inputs(device):
    layer, weight = gptq_layer(device, bias=integers(48))
    assert_multiplies_exactly(layer.bfloat16(), weight, device, dtype=torch.bfloat16)


@pytest.mark.backends("emulator:sm_80")
def test_a_gpu_without_wgmma(device):
    assert_multiplies_exactly(*gptq_layer(device, 328, shuffled=True), device, rows=19)


def test_a_row_has_the_same_bits_in_any_batch(device):
    """The first and last groups cancel, and are so large that what the others leave shows the order of the sum."""
    inputs, outputs = (4096, 2048) if device == "cuda" else (1024, 48)
    (tensors, weight), x = checkpoint(inputs, outputs), torch.randn(257, inputs).half()
    for name, length in (("qweight", 16), ("qzeros", 1), ("scales", 1)):
        tensors[name][-length:] = tensors[name][:length]
    x[:, :128] *= 4096
    x[:, -128:] = -x[:, :128]
    layer, x = QuantLinear.from_gptq(**on(device, tensors), batch_invariant=True), x.to(device)
    whole, expected = layer(x), x[:, 128:-128].cpu().float() @ weight[:, 128:-128].T
    torch.testing.assert_close(whole.cpu().float(), expected, rtol=0, atol=2)
    for first, count in ((256, 1), (5, 2), (100, 17)):
        assert torch.equal(layer(x[first : first + count]), whole[first : first + count])


@pytest.mark.backends("emulator")
def test_an_invariant_layer_keeps_one_tiling_where_others_change_it(device):
    def tilings(invariant):
        machine, layout = machine_for(torch.device(device)), Layout("int4", 2048, 4096, 128, "float16")
        return {tiling.for_weights(rows, 4096, layout, machine, invariant) for rows in (1, 2, 17, 257)}

    assert len(tilings(True)) == 1 < len(tilings(False))


@pytest.mark.backends("cuda")
@pytest.mark.parametrize("rows", [1, 17, 64, 100, 700])
def test_every_batch_size_of_a_large_layer(device, rows):
    layer, weight = gptq_layer(device, 2176, 4104, bias=integers(4104))
    assert_multiplies_exactly(layer, weight, device, rows)


def test_a_group_size_that_shapes_leave_open_is_refused():
    tensors, _ = checkpoint(192, 8, 96, kind="awq")
    with pytest.raises(TileError, match="fits sizes 96 and 128"):
        QuantLinear.from_awq(**tensors)
    assert QuantLinear.from_awq(**tensors, group_size=96).group_size == 96
    with pytest.raises(TileError, match="fits sizes 160 to 208"):
        QuantLinear.from_awq(**checkpoint(440, 8, 160, kind="awq")[0])


def test_inconsistent_tensors_are_refused_by_name():
    good, _ = checkpoint(256, 48)
    qweight, qzeros, scales, g_idx = (good[name] for name in ("qweight", "qzeros", "scales", "g_idx"))
    for change, message in [
        ({"qweight": qweight.long()}, "`qweight` is torch.int64"),
        ({"qweight": qweight.numpy()}, "`qweight` is a ndarray"),
        ({"qweight": qweight[:0]}, "`qweight` holds no values"),
        ({"qweight": qweight.T}, r"`scales` has shape \(2, 48\)(?s:.*)going by `qweight`"),
        ({"qzeros": qzeros[:1]}, "`qzeros` has shape"),
        ({"qzeros": qzeros.to("meta")}, "`qzeros` is on meta"),
        ({"scales": scales.T}, "`scales` has shape"),
        ({"scales": scales.int()}, "`scales` is torch.int32"),
        ({"scales": scales * torch.inf}, "`scales` holds NaN or infinity"),
        ({"g_idx": g_idx[1:]}, "`g_idx` has shape"),
        ({"g_idx": g_idx + 1}, "`g_idx` holds 2"),
        ({"g_idx": g_idx - 1}, "`g_idx` holds -1"),
        ({"g_idx": None, "group_size": 64}, "2 groups, which does not fit `group_size` 64"),
        ({"bias": torch.ones(47)}, "`bias` has shape"),
        ({"bits": 3}, "`bits` is 3"),
        ({"bits": 8}, "`qzeros` has shape"),
        ({"version": 3}, "`version` is 3"),
    ]:
        with pytest.raises(TileError, match=message):
            QuantLinear.from_gptq(**{**good, **change})
    with pytest.raises(TileError, match="`scales` has shape"):
        QuantLinear.from_awq(qweight, qzeros, scales)
