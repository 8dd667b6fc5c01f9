"""What the launcher asks of the CUDA driver, checked without a GPU."""

# ruff: noqa: E501

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from expecttest import assert_expected_inline

HERE = Path(__file__).parent


@pytest.mark.skipif(torch.cuda.is_available(), reason="the real driver is loaded, and other tests use it")
def test_launches_use_the_tensors_device_and_stream_from_any_thread(tmp_path):
    headers = [header for folder in sys.path for header in Path(folder).glob("nvidia/*/include/cuda.h")]
    if not headers:
        pytest.skip("needs cuda.h, from the nvidia-cuda-runtime package")
    library = tmp_path / "libcuda.so.1"
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{headers[0].parent}"]
    subprocess.run([os.environ.get("CXX", "c++"), *flags, HERE / "mock_driver.cpp", "-o", library], check=True)
    command = [sys.executable, HERE / "drive_mock_driver.py", library]
    transcript = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert_expected_inline(
        transcript,
        """\
load image context=101 relaxed=1
reserve 70000
encode sizes=64,20 strides=128 box=64,8 steps=1,1
launch probe grid=2,3,3 block=128,1,1 shared=70000 stream=41 context=101 overlaps=0 map=0x3f80 scale=0.5
no context: count=20
  context afterwards 0
encode sizes=64,8 strides=128 box=64,8 steps=1,1
launch probe grid=2,1,3 block=128,1,1 shared=70000 stream=41 context=101 overlaps=0 map=0x3f80 scale=0.5
another device's context: count=8
  context afterwards 100
encode sizes=64,9 strides=128 box=64,8 steps=1,1
launch probe grid=2,2,3 block=128,1,1 shared=70000 stream=41 context=101 overlaps=1 map=0x3f80 scale=0.5
new thread: count=9
  context afterwards 0
empty grid: returned
  context afterwards 100
oversized grid: TileError: probe needs a grid of (1, 65536, 1) blocks; the limit is (2147483647, 65535, 65535)
  context afterwards 100
too much shared memory: TileError: probe needs 200000 bytes of shared memory; this device allows 101376
  context afterwards 100
encode sizes=64,1 strides=128 box=64,8 steps=1,1
launch probe grid=2,1,3 block=128,1,1 shared=1024 stream=41 context=101 overlaps=0 map=0x3f80 scale=0.5
less shared memory: count=1
  context afterwards 100
encode sizes=64,1 strides=128 box=64,8 steps=1,1
launch probe grid=2,1,3 block=128,1,1 shared=70000 stream=41 context=101 overlaps=0 map=0x3f80 scale=0.5
more again: count=1
  context afterwards 100
encode sizes=64,24 strides=128 box=64,8 steps=1,1
launch probe grid=2,3,3 block=128,1,1 shared=70000 stream=0 context=101 overlaps=0 map=0x3f80 scale=0.5
waiting blocks, whole device: count=24
  context afterwards 100
waiting blocks, green stream: TileError: probe has 18 blocks that may wait for each other, but the 8 multiprocessors of the current green context hold only 16 at once
  context afterwards 100
encode sizes=64,1 strides=128 box=64,8 steps=1,1
launch probe grid=2,1,3 block=128,1,1 shared=70000 stream=41 context=101 overlaps=0 map=0x3f80 scale=0.5
another device's green context: count=1
  context afterwards 200
encode sizes=64,24 strides=128 box=64,8 steps=1,1
launch probe grid=2,3,3 block=128,1,1 shared=70000 stream=0 context=201 overlaps=0 map=0x3f80 scale=0.5
green context: count=24
  context afterwards 201
encode sizes=64,16 strides=128 box=64,8 steps=1,1
launch probe grid=2,2,3 block=128,1,1 shared=70000 stream=0 context=201 overlaps=0 map=0x3f80 scale=0.5
waiting blocks that fit: count=16
  context afterwards 201
waiting blocks that do not: TileError: probe has 18 blocks that may wait for each other, but the 8 multiprocessors of the current green context hold only 16 at once
  context afterwards 201
encode sizes=64,800 strides=128 box=64,8 steps=1,1
launch probe grid=2,100,3 block=128,1,1 shared=70000 stream=0 context=201 overlaps=0 map=0x3f80 scale=0.5
more than any device holds: count=800
  context afterwards 201
launched by Python: TileError: probe has 9 blocks that may wait for each other, but the 8 multiprocessors of the current green context hold only 8 at once
  context afterwards 201
encode sizes=64,1 strides=128 box=64,8 steps=1,1
failed launch: RuntimeError: CUDA error OUT_OF_RESOURCES (701) when launching probe
  context afterwards 201
""",
    )
