from xml.etree import ElementTree

import numpy as np
import pytest
from expecttest import assert_expected_inline
from inspected_kernels import column_read, matmul, two_launches

import tile_dsl.language as T
from tile_dsl import TileError
from tile_dsl.tools import plot_layout

SIZES = {"M": 128, "N": 128, "K": 128, "target": "cuda:sm_90a"}
SVG = "{http://www.w3.org/2000/svg}"


def labels(picture):
    """The labelled part as a reader sees it: a line of text for each height, from left to right."""
    lines = {}
    for text in ElementTree.fromstring(picture.svg).findall(f"{SVG}g")[-1].iter(f"{SVG}text"):
        lines.setdefault(float(text.get("y")), []).append((float(text.get("x")), text.text))
    return "\n".join(" ".join(text for _, text in sorted(line)) for _, line in sorted(lines.items()))


def test_an_accumulator_is_where_wgmma_leaves_it():
    holders = plot_layout(matmul, **SIZES)["y"].holders
    row, column = np.indices((64, 64))
    assert np.array_equal(holders[..., 0], row // 16 * 32 + row % 8 * 4 + column % 8 // 2)
    assert np.array_equal(holders[..., 1], column // 8 * 4 + row % 16 // 8 * 2 + column % 2)


def test_banks_are_those_of_the_128_byte_swizzle():
    row, column = np.indices((64, 64))
    address = row * 128 + column * 2
    assert np.array_equal(plot_layout(matmul, **SIZES)["x"].holders, (address ^ (address >> 3 & 0x70)) // 4 % 32)


def test_cells_carry_their_elements_labels():
    pictures = plot_layout(matmul, region=np.s_[23:25, 6:10], **SIZES)
    assert_expected_inline(
        labels(pictures["y"]),
        """\
6 7 8 9
T63 T63 T60 T60
23
r0 r1 r4 r5
T35 T35 T32 T32
24
r2 r3 r6 r7""",
    )
    assert_expected_inline(
        labels(pictures["x"]),
        """\
6 7 8 9
23 31 31 24 24
24 3 3 4 4""",
    )


def test_a_small_tile_is_labelled_whole_and_a_large_one_in_a_corner():
    small, large = plot_layout(column_read, 33)["tile"], plot_layout(matmul, tile=128, buffer="y", **SIZES)["y"]
    assert labels(small).splitlines()[-1].split() == [str(n) for n in (31, 31, *range(32))]
    assert "The part in the frame" in large.svg and len(large.svg) < 200_000


def test_copies_of_an_element_are_listed():
    sums = plot_layout(two_launches)["sums"]
    assert sums.holders.tolist() == [[0, 0], [32, 0], [64, 0], [96, 0]]
    assert "Also held by T+1, T+2, T+3, T+4, ..., T+31." in sums.svg


def test_pictures_are_saved_by_name_and_fit_their_pages(tmp_path):
    pictures = plot_layout(two_launches, save_directory=tmp_path / "new")
    assert sorted(path.name for path in (tmp_path / "new").iterdir()) == ["column.svg", "sums.svg", "values.svg"]
    for name in pictures:
        page = ElementTree.parse(tmp_path / "new" / f"{name}.svg").getroot()
        for box in page.iter(f"{SVG}rect"):
            for start, size in (("x", "width"), ("y", "height")):
                assert 0 <= float(box.get(start)) <= float(page.get(size)) - float(box.get(size))


def test_layouts_are_drawn_as_they_are_written(tmp_path):
    fragment = T.Fragment((2, 4), lambda i, j, copy: (copy * 4 + j, i), replicate=2)
    assert_expected_inline(
        labels(plot_layout(fragment, tmp_path, name="held", formats="pdf")["held"]),
        """\
0 1 2 3
T0 T1 T2 T3
0
r0 r0 r0 r0
T0 T1 T2 T3
1
r1 r1 r1 r1""",
    )
    stored = plot_layout(T.Layout((2, 3), lambda i, j: [j, i]), save_directory=tmp_path)["layout"]
    assert stored.holders.tolist() == [[0, 2, 4], [1, 3, 5]]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["held.svg", "layout.svg"]


@pytest.mark.parametrize(
    "keywords, message",
    [
        ({"buffer": "z"}, "Choose from x, w, y"),
        ({"region": np.s_[64:, :]}, "64 rows"),
        ({"region": 3}, "`region` is 3"),
    ],
)
def test_a_bad_choice_lists_what_there_is(keywords, message):
    with pytest.raises(TileError, match=message):
        plot_layout(matmul, **SIZES, **keywords)
