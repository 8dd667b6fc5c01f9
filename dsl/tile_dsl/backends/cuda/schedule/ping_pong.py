"""Ping-pong scheduling: warpgroups issue their matmuls one after another."""

from __future__ import annotations

from dataclasses import replace

from tile_dsl.backends.cuda.context import Context
from tile_dsl.backends.cuda.nodes import Acquire, PingPong, Wgmma
from tile_dsl.backends.cuda.schedule.rotate import Rotated
from tile_dsl.ir.stmt import Block, Let, Stmt
from tile_dsl.ir.visit import contains
from tile_dsl.targets.architectures import WARPGROUP


def ping_pong(context: Context, body: Block) -> Block:
    """Makes warpgroups issue a rotated loop's matmuls one after another, so one computes while another multiplies.

    A single token goes round the warpgroups. Nothing that waits for all of them may come while one holds it.
    Two warpgroups fall into that rhythm by themselves, and only lose by the barriers.
    """

    def rule(loop: Stmt) -> Stmt:
        if not isinstance(loop, Rotated) or context.is_in_thread_group:
            return loop
        matmuls = [position for position, stmt in enumerate(loop.body) if isinstance(stmt, Wgmma)]
        held = loop.body[matmuls[0] : matmuls[-1] + 1]
        if not all(isinstance(stmt, Wgmma | Acquire | Let) for stmt in held):
            return loop
        take, give = (PingPong(action, location=loop.location) for action in ("take", "give"))
        return replace(loop, body=(*loop.body[: matmuls[0]], take, *held, give, *loop.body[matmuls[-1] + 1 :]))

    alternates = context.threads > 2 * WARPGROUP and not context.is_ordered_by_hand
    result = context.transform(body, rule) if alternates else body
    return (PingPong("start"), *result) if contains(result, PingPong) else body
