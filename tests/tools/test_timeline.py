import json
import re
from itertools import groupby, pairwise

import numpy as np
import pytest
import torch
from expecttest import assert_expected_inline
from inspected_kernels import matmul, two_launches

from examples.attention import plain_attention
from examples.warp_roles import gemm_with_roles
from tile_dsl import TileError
from tile_dsl.backends.cuda.lower import stamps
from tile_dsl.backends.interface import Site
from tile_dsl.runtime.executable import Executable
from tile_dsl.tools import timeline, timelines

on_hopper = pytest.mark.backends("emulator", "cuda:sm_90a")


def operands(device):
    return [torch.randint(-2, 3, shape, device=device).half() for shape in [(192, 192), (192, 192)]]


def story(result, warp, launch=0):
    spans = [span for span in result.spans if (span.launch, span.block, span.warp) == (launch, 0, warp)]
    return "\n".join(f"{s.role}: {s.activity}" + (f", line {s.location.line}" if s.location else "") for s in spans)


def tracks(spans):
    return [list(track) for _, track in groupby(spans, lambda span: (span.launch, span.block, span.warp))]


@on_hopper
def test_each_role_tells_its_story(device):
    x, w = operands(device)
    result = timeline(matmul, x, w)
    assert torch.equal(result.outputs[0].float(), x.float() @ w.float()) and not result.remarks
    assert_expected_inline(
        story(result, 4),
        """\
producer: compute, line 13
producer: wait at barrier, line 13
producer: wait for previous kernel
producer: wait for free stage, line 19
producer: load, line 19
producer: wait for free stage, line 19
producer: load, line 19
producer: wait for free stage, line 19
producer: load, line 19""",
    )
    assert_expected_inline(
        story(result, 0),
        """\
consumer: compute, line 13
consumer: wait at barrier, line 13
consumer: wait for previous kernel
consumer: compute, line 17
consumer: wait for load, line 19
consumer: issue matmul, line 21
consumer: wait for matmul, line 21
consumer: wait for load, line 19
consumer: issue matmul, line 21
consumer: wait for matmul, line 21
consumer: wait for load, line 19
consumer: issue matmul, line 21
consumer: wait for matmul, line 21
consumer: wait for matmul, line 21
consumer: wait at barrier, line 22
consumer: compute, line 22
consumer: store, line 22""",
    )


@on_hopper
def test_times_agree_with_cause_and_effect(device):
    result = timeline(matmul, *operands(device))
    assert sorted({span.block for span in result.spans}) == [0, 2, 4, 6]
    assert all(a.start <= a.end == b.start for track in tracks(result.spans) for a, b in pairwise(track))
    for block in (0, 6):
        own = [span for span in result.spans if span.block == block]
        loads = [span.start for span in own if span.activity == "load"]
        landed = [span.end for span in own if (span.activity, span.warp) == ("wait for load", 3)]
        assert len(loads) == 3 and all(issued < seen for issued, seen in zip(loads, landed, strict=True))
    assert [len(track) for track in tracks(result.matmuls)] == [3] * 4


@on_hopper
def test_the_trace_holds_every_span_on_a_named_track(device, tmp_path):
    result = timeline(matmul, M=192, N=192, K=192)
    result.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    slices = [event for event in events if event["ph"] == "X"]
    assert len(slices) == len(result.spans) + len(result.matmuls)
    assert {names[event["tid"]] for event in slices if event["name"] == "load"} == {"warp 04 (producer)"}
    assert {event["args"]["source"] for event in slices if event["name"] == "issue matmul"} == {"T.gemm(x, w, y)"}
    assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(slices) if a["tid"] == b["tid"])
    assert re.search(r"% +wait for matmul +line 21: T.gemm\(x, w, y\)", str(result))


@pytest.mark.backends("emulator:sm_80", "cuda:sm_80")
def test_a_full_track_is_cut_short_and_says_so(device):
    x, w = operands(device)
    result = timeline(matmul, x, w, sampled_blocks=1, most_spans=9)
    assert torch.equal(result.outputs[0].float(), x.float() @ w.float())
    assert [len(track) for track in tracks(result.spans)] == [9] * 4
    assert "Only the first 9 of a warp's" in str(result)
    assert_expected_inline(
        story(result, 1),
        """\
worker: compute, line 13
worker: compute, line 17
worker: load, line 19
worker: compute, line 21
worker: wait at barrier, line 18
worker: wait for load, line 18
worker: wait at barrier, line 18
worker: load, line 19
worker: multiply, line 21""",
    )


@on_hopper
def test_written_arguments_end_as_after_one_call(device):
    x, order = torch.rand(32, 128, device=device) + 1, torch.arange(31, -1, -1, dtype=torch.int32, device=device)
    expected = x / x.sum(1, keepdim=True)
    expected[:, 1] = expected[:, 0].flip(0)
    result = timeline(two_launches, x, order, sampled_blocks=100, most_spans=32)
    torch.testing.assert_close(x, expected)
    assert {(span.launch, span.block) for span in result.spans} == {(1, 0), *((0, block) for block in range(8))}
    assert "worker, launch 2: 1 warp" in str(result)


@on_hopper
def test_roles_by_hand_are_named_by_what_they_do(device):
    result = timeline(gemm_with_roles, 128, 64, 128, tile_n=64)
    assert [track[0].role for track in tracks(result.spans)] == ["consumer"] * 8 + ["producer"] * 4


def test_stamps_leave_matmuls_asynchronous_and_ordinary_builds_alone():
    kernel = plain_attention(1, 1, 512, 64, True)
    options = kernel._executable.options
    stamped = Executable(stamps.with_records(kernel.program, 4, 64)[0], options, "cuda:sm_90a")
    assert "ptxas" not in str(stamped.remarks())  # it says when it runs matmuls one at a time
    groups = re.findall(r"wgmma_fence\(\)(.*?)wgmma_commit", stamped.source(), re.DOTALL)
    assert groups and not any("stamp" in group for group in groups)
    plain = Executable(kernel.program, options, "cuda:sm_90a").source()
    assert "stamp" not in plain
    assert re.findall(r"wgmma_\w+(?:<\d>)?", plain) == re.findall(r"wgmma_\w+(?:<\d>)?", stamped.source())


def test_cycles_become_nanoseconds_across_the_counters_wrap():
    launch = matmul.compile(M=64, N=64, K=64).program.launches[0]
    words = np.zeros((1, 1, 2, stamps.HEADER_WORDS + 3), np.int64)
    for warp, first in enumerate((2**32 - 100, 2**32 + 100)):
        events = zip((0, 400, 2000), (stamps.Activity.LOAD, stamps.Activity.STORE, stamps.Activity.END), strict=True)
        words[0, 0, warp] = [7, 5000, 6000, 3, *(event << 32 | (first + cycles) % 2**32 for cycles, event in events)]
    spans, _ = timelines._read(words, [Site(None)], [launch], nominal_hertz=1)
    assert [(span.start, span.end) for span in spans] == [(0, 200), (200, 1000), (100, 300), (300, 1100)]


@pytest.mark.parametrize(
    "keywords, message",
    [
        ({"X": torch.empty(8, 128)}, "measured on an NVIDIA GPU, but this call would run on cpu"),
        ({"target": "emulator"}, r"Add rows=\.\.\."),
        ({"target": "emulator", "rows": 4, "sampled_blocks": 0}, "`sampled_blocks` is 0"),
        ({"target": "emulator", "rows": 4, "most_spans": 10**9}, "fewer spans"),
    ],
)
def test_what_cannot_be_measured_is_refused(keywords, message):
    with pytest.raises(TileError, match=message):
        timeline(two_launches, **keywords)
