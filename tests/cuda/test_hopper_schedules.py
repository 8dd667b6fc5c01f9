"""Plain programs get the schedule that an expert would write."""

import pytest

import tile_dsl.language as T
from examples.attention import plain_attention
from examples.gemm import relu_gemm
from tile_dsl.backends.cuda.nodes import Acquire, Release, Sync, Wait, Wgmma
from tile_dsl.backends.cuda.pipeline import schedule
from tile_dsl.backends.cuda.schedule.grid import place_blocks
from tile_dsl.backends.interface import Assumptions
from tile_dsl.ir.evaluate import evaluate
from tile_dsl.ir.expr import Call, Select, Var
from tile_dsl.ir.stmt import For, If, Parallel, Reduce
from tile_dsl.ir.visit import expressions, rewrite, subexpressions, walk
from tile_dsl.targets.selection import Target


def schedule_of(kernel):
    """The schedule of a kernel's only launch, for aligned tensors."""
    program = kernel.program
    (launch,) = program.launches
    return schedule(program, launch, Target("cuda", "sm_90a"), Assumptions((True,) * len(program.tensors)))


def statements(block, kind):
    return [stmt for stmt in walk(block) if isinstance(stmt, kind)]


@pytest.fixture(scope="module")
def gemm():
    return schedule_of(relu_gemm.compile(M=512, N=512, K=512))


@pytest.fixture(scope="module")
def attention():
    return schedule_of(plain_attention(1, 2, 1024, 128, True))


def pipelined_body(scheduled):
    (loop,) = [loop for loop in statements(scheduled.body, For) if loop.stages]
    return loop.body


def outline(block):
    """The statements that order a pipeline, in words."""
    words = []
    for stmt in walk(block):
        match stmt:
            case Acquire() | Release():
                words.append(f"{type(stmt).__name__.lower()} {' '.join(sorted(b.name for b in stmt.pipeline.buffers))}")
            case Wgmma():
                words.append(f"multiply into {stmt.c.buffer.name}")
            case Wait():
                words.append(f"leave {stmt.pending} in flight")
            case Reduce():
                words.append(stmt.op)
            case Sync():
                words.append("barrier")
    return words


def test_a_pipelined_loop_gets_a_producer_warp(gemm):
    assert {tile.name: pipeline.stages >= 3 for tile, pipeline in gemm.context.pipelines.items()} == {
        "x": True,
        "w": True,
    }
    assert gemm.occupancy.threads > gemm.context.threads == 128


def test_one_matmul_stays_in_flight_and_the_stage_of_the_one_before_is_released(gemm):
    assert outline(pipelined_body(gemm)) == ["acquire w x", "multiply into y", "leave 1 in flight", "release w x"]


def test_a_stage_is_released_at_its_last_read():
    @T.prim_func
    def program(X: T.Tensor((8, 16, 32)), Y: T.Tensor((8, 16))):
        with T.Kernel(1, threads=128):
            x, held, sums = T.alloc_shared((16, 32)), T.alloc_fragment((16, 32)), T.alloc_fragment((16,))
            for step in T.Pipelined(8, num_stages=2):
                T.copy(X[step, :, :], x)
                T.copy(x, held)
                T.reduce_sum(held, sums, dim=1)
                T.copy(sums, Y[step, :])

    assert outline(pipelined_body(schedule_of(program))) == ["acquire x", "release x", "sum"]


def test_the_second_matmul_of_attention_runs_under_the_next_softmax(attention):
    assert [word for word in outline(pipelined_body(attention)) if not word.startswith("acquire")] == [
        "multiply into scores",
        "multiply into out",
        "leave 1 in flight",
        "release k",
        "max",
        "sum",
        "leave 0 in flight",
        "release v",
    ]


def test_only_tiles_that_a_mask_cuts_pay_for_it(attention):
    def selects(block):
        exprs = (expr for stmt in walk(block) for expr in expressions(stmt))
        return any(isinstance(node, Select) for expr in exprs for node in subexpressions(expr))

    body = pipelined_body(attention)
    (choice,) = [stmt for stmt in body if selects([stmt])]
    assert isinstance(choice, If) and selects(statements(choice.orelse, Parallel)) and not selects(choice.body)


def test_long_blocks_start_first(attention):
    (count, _, _), lets = place_blocks(attention.context)
    hardware, order = Var("hardware"), []
    for index in range(evaluate(count, {})):
        values = {hardware: index}
        for let in lets:
            value = rewrite(let.value, lambda node: hardware if isinstance(node, Call) else node)
            values[let.var] = evaluate(value, values)
        order.append(values[attention.context.launch.blocks[0]])
    assert order == [block for block in reversed(range(8)) for _head in range(2)]


def test_tiles_that_are_never_alive_together_share_memory():
    @T.prim_func
    def program(X: T.Tensor((2, 128, 256)), Y: T.Tensor((2, 256, 128))):
        with T.Kernel(1, threads=128):
            for half in (0, 1):
                tile = T.alloc_shared((128, 256))
                T.copy(X[half, :, :], tile)
                for j, i in T.Parallel(256, 128):
                    Y[half, j, i] = tile[i, j]

    assert schedule_of(program).shared_bytes == 128 * 256 * 4
