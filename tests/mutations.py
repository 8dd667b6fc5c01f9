"""Plants faults in a copy of the compiler, one at a time, and checks that the tests catch each with no GPU.

python -m tests.mutations                        # every fault, against the test that should catch it
python -m tests.mutations wrong_swizzle --tests tests/fuzz
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PARTS = ("csrc", "docs", "dsl", "examples", "tests", "tile_ops")


@dataclass(frozen=True)
class Fault:
    """`right` occurs once in `file`, under dsl/tile_dsl, and `test` fails when it is replaced by `wrong`."""

    file: str
    right: str
    wrong: str
    test: str


EXAMPLE = "tests/test_examples.py::test_example_matches_torch[emulator-{}]".format
PIPELINES = "tests/faults/test_pipelines_and_barriers.py::test_{}".format
BEFORE_HOPPER = "tests/faults/test_before_hopper.py::test_{}".format
HAZARDS = "tests/cuda/test_schedule_hazards.py::test_{}".format

FAULTS = {
    "dropped_barrier": Fault(
        "backends/cuda/barriers.py",
        "if conflict or fence or drain else None",
        "if fence or drain else None",
        EXAMPLE("flipped"),
    ),
    "no_barrier_between_turns": Fault(
        "backends/cuda/barriers.py",
        "if left <= pending:",
        "if True:",
        HAZARDS("a_tile_read_on_every_turn_keeps_its_memory"),
    ),
    "no_barrier_where_memory_changes_hands": Fault(
        "backends/cuda/barriers.py",
        'if first is second or "global" in (first.scope, second.scope):',
        "if True:",
        PIPELINES("a_tile_cleared_in_the_memory_of_one_just_read_spoils_nothing"),
    ),
    "missing_proxy_fence": Fault(
        "backends/cuda/barriers.py",
        'fence |= new.kind == "engine" and old.buffer is new.buffer',
        "pass",
        HAZARDS("an_operand_computed_on_each_turn_is_ordered_with_its_product"),
    ),
    "unfenced_staging": Fault("backends/cuda/stores.py", 'call("fence_proxy_async"),', "", EXAMPLE("relu_gemm")),
    "stage_released_under_its_product": Fault(
        "backends/cuda/waits.py",
        "readers[-1].releases.append(replace(stmt, after_wait=True))",
        "self.result.append(stmt)",
        EXAMPLE("relu_gemm"),
    ),
    "stage_released_at_its_first_read": Fault(
        "backends/cuda/rings.py", "after[last] +=", "after[first] +=", HAZARDS("a_stage_read_twice_is_kept_for_both")
    ),
    "stage_released_by_one_lane_alone": Fault(
        "backends/cuda/roles.py",
        'yield call("sync_warp", where)',
        "pass",
        PIPELINES("rows_that_are_not_multiples_of_16_bytes_pass_through_a_pipeline"),
    ),
    "wrong_parity": Fault(
        "backends/cuda/roles.py",
        'call("mbarrier_wait", full, Load(ring.phase, ()),',
        'call("mbarrier_wait", full, 0,',
        EXAMPLE("relu_gemm"),
    ),
    "wrong_swizzle": Fault(
        "backends/cuda/shared_layout.py",
        "row % PATTERN_ROWS // (128 // self.swizzle)",
        "row % (self.swizzle // CHUNK_BYTES)",
        EXAMPLE("int4_gemm"),
    ),
    "wrong_descriptor_stride": Fault(
        "backends/cuda/wgmma.py",
        "layout.rows * layout.swizzle if across else CHUNK_BYTES",
        "PATTERN_ROWS * layout.swizzle if across else CHUNK_BYTES",
        EXAMPLE("relu_gemm"),
    ),
    "missing_wgmma_wait": Fault(
        "backends/cuda/waits.py",
        "self.retire_through([flight.blocks(stmt) for flight in self.flights])",
        "pass",
        EXAMPLE("plain_attention"),
    ),
    "operand_changed_under_its_product": Fault(
        "backends/cuda/waits.py",
        "or b in effect.changed",
        "",
        HAZARDS("an_operand_computed_on_each_turn_is_ordered_with_its_product"),
    ),
    "missing_edge_mask": Fault(
        "ir/expr.py",
        'for check in (binary("<=", 0, index), binary("<", index, size))]',
        'for check in (binary("<=", 0, index),)]',
        EXAMPLE("flipped"),
    ),
    "vector_across_an_edge": Fault(
        "backends/cuda/vectors.py",
        "0 if slope > 0 or agree else width - 1",
        "0",
        PIPELINES("rows_that_are_not_multiples_of_16_bytes_pass_through_a_pipeline"),
    ),
    "padding_counted_in_a_reduction": Fault(
        "backends/cuda/reductions.py",
        'all_of(binary("<", index, extent) for index, extent in held)',
        "all_of([])",
        HAZARDS("registers_that_pad_a_fragment_are_not_summed"),
    ),
    "masked_tile_left_untrimmed": Fault(
        "backends/cuda/rings.py",
        "yield from context.when(negate(within_limits(source, corner)), [loop])",
        "pass",
        HAZARDS("a_pipelined_slice_is_zero_past_its_end"),
    ),
    "buffers_overlap_while_alive": Fault(
        "backends/cuda/allocate.py",
        "if life.meets(loop) and not made_each_turn:",
        "if False:",
        HAZARDS("a_tile_read_on_every_turn_keeps_its_memory"),
    ),
    "stage_filled_over_a_live_buffer": Fault(
        "backends/cuda/allocate.py",
        "result[buffer].first = 0",
        "pass",
        HAZARDS("the_producer_does_not_run_ahead_into_a_tile_in_use"),
    ),
    "replica_also_adds": Fault(
        "backends/cuda/loops.py",
        "isinstance(stmt, Store | Atomic) and stmt.buffer.scope in",
        "isinstance(stmt, Store) and stmt.buffer.scope in",
        HAZARDS("a_value_that_several_threads_hold_is_added_once"),
    ),
    "mask_peeled_too_far": Fault(
        "passes/masks.py",
        "rest + min(0, factor * last[atom])",
        "rest + min(0, factor * (last[atom] - 1))",
        HAZARDS("a_mask_that_cuts_one_corner_of_a_tile_is_applied"),
    ),
    "staging_slot_reused_early": Fault(
        "backends/cuda/stores.py",
        "tma_wait_read<{slots - 1}>",
        "tma_wait_read<{slots}>",
        HAZARDS("a_result_wider_than_its_staging_arrives_whole"),
    ),
    "illegal_rotation": Fault(
        "backends/cuda/rotate.py",
        "if first.meets(last) or not",
        "if not",
        HAZARDS("a_product_is_not_put_off_past_a_turn_that_overwrites_its_result"),
    ),
    "one_copy_too_many_left_in_flight": Fault(
        "backends/cuda/async_copies.py",
        "pending=count - 2",
        "pending=count - 1",
        BEFORE_HOPPER("a_pipelined_loop_gives_the_serial_result"),
    ),
    "copy_ahead_of_a_write_to_its_source": Fault(
        "backends/cuda/async_copies.py",
        "and ahead.source.buffer not in changed",
        "",
        BEFORE_HOPPER("a_pipelined_loop_gives_the_serial_result"),
    ),
    "copy_ahead_past_a_ragged_edge": Fault(
        "backends/cuda/async_copies.py",
        'binary("min", present, end - column)',
        "present",
        BEFORE_HOPPER("rows_that_are_not_multiples_of_16_bytes_pass_through_a_pipeline"),
    ),
    "one_turn_too_many_unchecked": Fault(
        "backends/cuda/inner_turns.py",
        "rest // rate + 1",
        "(rest + 1) // rate + 1",
        BEFORE_HOPPER("unchecked_turns_end_before_a_tile_that_is_one_row_short"),
    ),
    "wrong_mma_operand_layout": Fault(
        "backends/cuda/mma.py",
        "registers = [Mode(run, 1, 1), Mode(2, 1, 4 * run), Mode(",
        "registers = [Mode(2, 1, 4 * run), Mode(run, 1, 1), Mode(",
        BEFORE_HOPPER("a_result_feeds_the_next_product"),
    ),
}


def run_tests(tree, tests):
    """Pytest's exit status, and its first failure with the reason."""
    environment = {"TILE_CACHE_DIR": str(tree / "cache"), **os.environ, "PYTHONDONTWRITEBYTECODE": "1"}
    environment |= {"PYTHONPATH": f"{tree / 'dsl'}{os.pathsep}{tree}", "CUDA_VISIBLE_DEVICES": "", "COLUMNS": "300"}
    command = [sys.executable, "-m", "pytest", "-xq", "--tb=no", "-rfE", "--backend=emulator", *tests]
    result = subprocess.run(command, cwd=tree, env=environment, capture_output=True, text=True)
    failure = re.search(r"^(?:FAILED|ERROR) (.*)", result.stdout, re.MULTILINE)
    return result.returncode, failure[1] if failure else (result.stdout + result.stderr).strip().rpartition("\n")[2]


def try_fault(tree, fault, tests):
    path = tree / "dsl/tile_dsl" / fault.file
    original = path.read_text()
    if original.count(fault.right) != 1:
        return "STALE", f"{fault.file} has `{fault.right}` {original.count(fault.right)} times"
    path.write_text(original.replace(fault.right, fault.wrong))
    status, detail = run_tests(tree, tests or [fault.test])
    path.write_text(original)
    if status == 0:
        return "MISSED", detail
    # A fault that merely crashes the compiler says nothing about the tests.
    is_finding = status == 1 and re.search(r" - (\S*TileError|AssertionError|assert)", detail)
    return "caught" if is_finding else "BROKEN", detail


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("faults", nargs="*", help=f"any of: {', '.join(FAULTS)}")
    parser.add_argument("--tests", nargs="+", help="run these instead of each fault's own test")
    arguments = parser.parse_args()
    if unknown := set(arguments.faults) - set(FAULTS):
        parser.error(f"no such fault: {', '.join(sorted(unknown))}")
    faults = {name: FAULTS[name] for name in arguments.faults or FAULTS}
    with tempfile.TemporaryDirectory(prefix="tile-mutations-") as folder:
        tree = Path(folder)
        shutil.copy(ROOT / "pyproject.toml", tree)
        for part in PARTS:
            shutil.copytree(ROOT / part, tree / part, ignore=shutil.ignore_patterns("__pycache__"))
        status, detail = run_tests(tree, arguments.tests or dict.fromkeys(fault.test for fault in faults.values()))
        if status:
            sys.exit(f"the tests fail with no fault planted: {detail}")
        caught = 0
        for name, fault in faults.items():
            verdict, detail = try_fault(tree, fault, arguments.tests)
            print(f"{verdict:<7}{name}\n         {detail}", flush=True)
            caught += verdict == "caught"
    print(f"{caught} of {len(faults)} faults caught")
    sys.exit(caught != len(faults))


if __name__ == "__main__":
    main()
