"""Plants faults in a copy of the compiler, one at a time, and checks that the tests catch each with no GPU.

python -m tests.mutations                        # every fault, against the test that should catch it
python -m tests.mutations wrong_swizzle --tests tests/fuzz

Some are left to the fuzzer, which tries the seeds of one theme in order until a program fails.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PARTS = ("csrc", "docs", "dsl", "examples", "tests", "tile_ops")
MOST_SEEDS = 3000


@dataclass(frozen=True)
class Fuzzer:
    theme: str


@dataclass(frozen=True)
class Fault:
    """`right` occurs once in `file`, under dsl/tile_dsl, and `test` fails when it is replaced by `wrong`."""

    file: str
    right: str
    wrong: str
    test: str | Fuzzer


EXAMPLE = "tests/test_examples.py::test_example_matches_torch[emulator-{}]".format
PIPELINES = "tests/faults/test_pipelines_and_barriers.py::test_{}".format
BEFORE_HOPPER = "tests/faults/test_before_hopper.py::test_{}".format
HAZARDS = "tests/cuda/test_schedule_hazards.py::test_{}".format
EPILOGUES = "tests/cuda/test_epilogues.py::test_{}".format

FAULTS = {
    "stores_that_may_meet_change_places": Fault(
        "backends/cuda/lower/loops.py",
        'proves(binary("!=", a, b))',
        "True",
        EPILOGUES("two_stores_to_one_tensor_are_vectors_if_they_cannot_meet"),
    ),
    "store_overtakes_its_own_earlier_one": Fault(
        "backends/cuda/memory/store_waits.py",
        "sum(groups[position + 1 :])",
        "sum(groups[position:])",
        EPILOGUES("an_epilogue_waits_only_for_the_stores_that_it_overwrites"),
    ),
    "guarded_load_loses_its_condition": Fault(
        "backends/cuda/lower/loops.py",
        "self._gather(load, stmt.condition)",
        "self._gather(load)",
        EPILOGUES("a_guarded_load_reads_nothing_that_its_condition_excludes"),
    ),
    "dropped_barrier": Fault(
        "backends/cuda/memory/barriers.py",
        "if conflict or fence or drain else None",
        "if fence or drain else None",
        EXAMPLE("flipped"),
    ),
    "no_barrier_between_iterations": Fault(
        "backends/cuda/memory/barriers.py",
        "if left <= pending:",
        "if True:",
        HAZARDS("a_tile_read_on_every_iteration_keeps_its_memory"),
    ),
    "no_barrier_where_memory_changes_hands": Fault(
        "backends/cuda/memory/barriers.py",
        'if first is second or "global" in (first.scope, second.scope):',
        "if True:",
        PIPELINES("a_tile_cleared_in_the_memory_of_one_just_read_spoils_nothing"),
    ),
    "missing_proxy_fence": Fault(
        "backends/cuda/memory/barriers.py",
        'fence |= new.kind == "engine" and old.buffer is new.buffer',
        "pass",
        HAZARDS("an_operand_computed_on_each_iteration_is_ordered_with_its_matmul"),
    ),
    "unfenced_staging": Fault(
        "backends/cuda/memory/epilogue.py", 'call("fence_proxy_async"),', "", EXAMPLE("relu_gemm")
    ),
    "stage_released_under_its_matmul": Fault(
        "backends/cuda/mma/waits.py",
        "readers[-1].releases.append(replace(stmt, after_wait=True))",
        "self.result.append(stmt)",
        EXAMPLE("relu_gemm"),
    ),
    "stage_released_at_its_first_read": Fault(
        "backends/cuda/schedule/multistage.py",
        "after[last].append",
        "after[first].append",
        HAZARDS("a_stage_read_twice_is_kept_for_both"),
    ),
    "stage_released_by_one_lane_alone": Fault(
        "backends/cuda/lower/warp_specialization.py",
        'yield call("sync_warp", where)',
        "pass",
        PIPELINES("rows_that_are_not_multiples_of_16_bytes_pass_through_a_pipeline"),
    ),
    "wrong_parity": Fault(
        "backends/cuda/lower/warp_specialization.py",
        "full, Load(pipeline.phase, ()),",
        "full, 0,",
        EXAMPLE("relu_gemm"),
    ),
    "wrong_swizzle": Fault(
        "backends/cuda/layout/shared.py",
        "row % PATTERN_ROWS // (128 // self.swizzle)",
        "row % (self.swizzle // CHUNK_BYTES)",
        EXAMPLE("int4_gemm"),
    ),
    "wrong_descriptor_stride": Fault(
        "backends/cuda/mma/wgmma.py",
        "layout.rows * layout.swizzle if across else CHUNK_BYTES",
        "PATTERN_ROWS * layout.swizzle if across else CHUNK_BYTES",
        EXAMPLE("relu_gemm"),
    ),
    "missing_wgmma_wait": Fault(
        "backends/cuda/mma/waits.py",
        "self.retire_through([flight.blocks(stmt) for flight in self.flights])",
        "pass",
        EXAMPLE("plain_attention"),
    ),
    "operand_changed_under_its_matmul": Fault(
        "backends/cuda/mma/waits.py",
        "or b in effect.changed",
        "",
        HAZARDS("an_operand_computed_on_each_iteration_is_ordered_with_its_matmul"),
    ),
    "missing_edge_mask": Fault(
        "ir/expr.py",
        'for check in (binary("<=", 0, index), binary("<", index, size))]',
        'for check in (binary("<=", 0, index),)]',
        EXAMPLE("flipped"),
    ),
    "vector_across_an_edge": Fault(
        "backends/cuda/layout/vectors.py",
        "0 if slope > 0 or agree else width - 1",
        "0",
        PIPELINES("rows_that_are_not_multiples_of_16_bytes_pass_through_a_pipeline"),
    ),
    "padding_counted_in_a_reduction": Fault(
        "backends/cuda/lower/reductions.py",
        'all_of(binary("<", index, extent) for index, extent in held)',
        "all_of([])",
        HAZARDS("registers_that_pad_a_fragment_are_not_summed"),
    ),
    "masked_tile_left_untrimmed": Fault(
        "backends/cuda/schedule/multistage.py",
        "yield from context.when(negate(within_limits(source, corner)), [loop])",
        "pass",
        HAZARDS("a_pipelined_slice_is_zero_past_its_end"),
    ),
    "buffers_overlap_while_alive": Fault(
        "backends/cuda/memory/allocate.py",
        "if life.meets(loop) and not made_each_iteration:",
        "if False:",
        HAZARDS("a_tile_read_on_every_iteration_keeps_its_memory"),
    ),
    "stage_filled_over_a_live_buffer": Fault(
        "backends/cuda/memory/allocate.py",
        "result[buffer].first = 0",
        "pass",
        HAZARDS("the_producer_does_not_run_ahead_into_a_tile_in_use"),
    ),
    "replica_also_adds": Fault(
        "backends/cuda/lower/loops.py",
        "isinstance(stmt, Store | Atomic) and stmt.buffer.scope in",
        "isinstance(stmt, Store) and stmt.buffer.scope in",
        HAZARDS("a_value_that_several_threads_hold_is_added_once"),
    ),
    "mask_peeled_too_far": Fault(
        "transforms/masks.py",
        "rest + min(0, factor * last[atom])",
        "rest + min(0, factor * (last[atom] - 1))",
        HAZARDS("a_mask_that_cuts_one_corner_of_a_tile_is_applied"),
    ),
    "staging_slot_reused_early": Fault(
        "backends/cuda/memory/epilogue.py",
        "template=(slots - 1,)",
        "template=(slots,)",
        HAZARDS("a_result_wider_than_its_staging_arrives_whole"),
    ),
    "planes_taken_to_be_apart": Fault(
        "analysis/subscripts.py",
        "a != b and None not in (a, b)",
        "None not in (a, b)",
        Fuzzer("persistent"),
    ),
    "origin_clamped_unasked": Fault(
        "backends/cuda/memory/epilogue.py",
        "all_of([*origins.tests, mask])",
        "mask",
        HAZARDS("results_that_memory_places_land_in_order"),
    ),
    "illegal_rotation": Fault(
        "backends/cuda/schedule/rotate.py",
        "if first.meets(last) or not",
        "if not",
        HAZARDS("a_matmul_is_not_put_off_past_an_iteration_that_overwrites_its_result"),
    ),
    "one_copy_too_many_left_in_flight": Fault(
        "backends/cuda/schedule/async_copies.py",
        "pending=count - 2",
        "pending=count - 1",
        BEFORE_HOPPER("a_pipelined_loop_gives_the_serial_result"),
    ),
    "copy_ahead_of_a_write_to_its_source": Fault(
        "backends/cuda/schedule/async_copies.py",
        "and ahead.source.buffer not in changed",
        "",
        BEFORE_HOPPER("a_pipelined_loop_gives_the_serial_result"),
    ),
    "copy_ahead_past_a_ragged_edge": Fault(
        "backends/cuda/schedule/async_copies.py",
        'binary("min", present, end - column)',
        "present",
        BEFORE_HOPPER("rows_that_are_not_multiples_of_16_bytes_pass_through_a_pipeline"),
    ),
    "one_iteration_too_many_unchecked": Fault(
        "backends/cuda/schedule/interior.py",
        "rest // rate + 1",
        "(rest + 1) // rate + 1",
        BEFORE_HOPPER("unchecked_iterations_end_before_a_tile_that_is_one_row_short"),
    ),
    "wrong_mma_operand_layout": Fault(
        "backends/cuda/mma/mma_sync.py",
        "registers = [Mode(run, 1, 1), Mode(2, 1, 4 * run), Mode(",
        "registers = [Mode(2, 1, 4 * run), Mode(run, 1, 1), Mode(",
        BEFORE_HOPPER("a_result_feeds_the_next_matmul"),
    ),
    "stage_refilled_under_plain_loads": Fault(
        "backends/cuda/lower/warp_specialization.py", "if release.fence:", "if False:", Fuzzer("thin")
    ),
    "tile_handed_back_unfenced": Fault(
        "backends/cuda/lower/explicit.py", "writes or ordinary_reads(stmt) & refilled", "writes", Fuzzer("barriers")
    ),
    "no_race_check_in_roles": Fault(
        "checks/races.py",
        "children(stmt, path):\n                    visit(",
        "() if isinstance(stmt, ThreadGroup) else children(stmt, path):\n                    visit(",
        Fuzzer("faults"),
    ),
    "accumulation_loses_updates": Fault(
        "transforms/accumulations.py",
        "update(_narrowed(stmt, dtype))",
        "as_store(stmt)",
        Fuzzer("accumulation"),
    ),
    "histogram_of_threads_loses_updates": Fault(
        "transforms/accumulations.py",
        "shares = from_memory and not is_uniform",
        "shares = False and not is_uniform",
        Fuzzer("accumulation"),
    ),
    "racing_blocks_accepted": Fault("checks/blocks.py", "if blocks and written:", "if False:", Fuzzer("faults")),
    "leaking_variable_accepted": Fault(
        "checks/pipeline.py", "    check_variables_in_loops(launch, uniformity)\n", "", Fuzzer("faults")
    ),
    "expanded_operation_escapes_the_check": Fault(
        "checks/divergence.py", " or (operation and uniformity.from_threads(stmt))", "", Fuzzer("faults")
    ),
    "blocks_value_added_by_every_thread": Fault(
        "transforms/block_atomics.py", "return once(add)", "return add", Fuzzer("threads")
    ),
    "arm_not_taken_has_its_effects": Fault(
        "frontend/arms.py", "if may_run_anyway and not shows:", "if may_run_anyway:", Fuzzer("threads")
    ),
    "unwritten_read_accepted": Fault("checks/pipeline.py", "    check_unwritten(program)\n", "", Fuzzer("faults")),
    "folded_index_counts_from_the_end": Fault(
        "frontend/tensors.py",
        "is_plain_constant(index) and as_int(index) < 0",
        "(known_int(index) or 0) < 0",
        Fuzzer("edges"),
    ),
    "index_arithmetic_overflows": Fault(
        "analysis/overflow.py", "if low < least or high > greatest:", "if False:", Fuzzer("numbers")
    ),
    "padding_wins_a_maximum": Fault("transforms/padding.py", "if not extremes.exist:", "if True:", Fuzzer("edges")),
    "integers_pass_through_floats": Fault(
        "frontend/values.py",
        "select(exact, cast(in_type(whole), wanted), cast(in_type(float64), wanted))",
        "cast(default.use(), wanted)",
        Fuzzer("numbers"),
    ),
    "narrow_shift_loses_bits": Fault("frontend/values.py", ", shifts=loses_bits", "", Fuzzer("numbers")),
    "literal_rounded_twice": Fault(
        "frontend/values.py",
        "is_precise = wanted == float64 or",
        "is_precise =",
        Fuzzer("numbers"),
    ),
    "scan_accumulates_in_16_bits": Fault(
        "language/tiles/reductions.py", "if target.buffer.dtype.is_narrow_float or", "if", Fuzzer("numbers")
    ),
}


def run(tree, *arguments):
    environment = {"TILE_CACHE_DIR": str(tree / "cache"), **os.environ, "PYTHONDONTWRITEBYTECODE": "1"}
    environment |= {"PYTHONPATH": f"{tree / 'dsl'}{os.pathsep}{tree}", "CUDA_VISIBLE_DEVICES": "", "COLUMNS": "300"}
    return subprocess.run([sys.executable, "-m", *arguments], cwd=tree, env=environment, capture_output=True, text=True)


def last_line(result):
    return (result.stdout + result.stderr).strip().rpartition("\n")[2]


def run_tests(tree, tests):
    """Pytest's exit status, and its first failure with the reason."""
    result = run(tree, "pytest", "-xq", "--tb=no", "-rfE", "--backend=emulator", *tests)
    failure = re.search(r"^(?:FAILED|ERROR) (.*)", result.stdout, re.MULTILINE)
    return result.returncode, failure[1] if failure else last_line(result)


@contextmanager
def planted(tree, fault):
    path = tree / "dsl/tile_dsl" / fault.file
    original = path.read_text()
    path.write_text(original.replace(fault.right, fault.wrong))
    yield
    path.write_text(original)


def try_tests(tree, fault, tests):
    with planted(tree, fault):
        status, detail = run_tests(tree, tests)
    if status == 0:
        return "MISSED", detail
    # A fault that merely crashes the compiler says nothing about the tests.
    is_finding = status == 1 and re.search(r" - (\S*(Tile|Program)Error|AssertionError|assert)", detail)
    return "caught" if is_finding else "BROKEN", detail


def try_fuzzer(tree, fault):
    """The seed that fails must pass once the fault is taken out again."""
    options = "tests.fuzz", "--theme", fault.test.theme, "--first", "--shrink", "0", "--seeds"
    with planted(tree, fault):
        result = run(tree, *options, f"0:{MOST_SEEDS}")
    failure = re.search(r"^\S*?(\d+)\.py: (\w+): (.*)", result.stdout, re.MULTILINE)
    if not failure:
        return "BROKEN" if result.returncode else "MISSED", last_line(result)
    seed, verdict, reason = failure.groups()
    if run(tree, *options, seed).returncode:
        return "BROKEN", f"seed {seed} fails with no fault planted"
    tried = int(re.search(r"^(\d+) right", result.stdout, re.MULTILINE)[1]) + 1
    detail = f"seed {seed}, program {tried} of the theme `{fault.test.theme}`: {verdict}: {reason}"
    return "BROKEN" if verdict == "crashed" else "caught", detail


def try_fault(tree, fault, tests):
    count = (tree / "dsl/tile_dsl" / fault.file).read_text().count(fault.right)
    if count != 1:
        return "STALE", f"{fault.file} has `{fault.right}` {count} times"
    if isinstance(fault.test, Fuzzer) and not tests:
        return try_fuzzer(tree, fault)
    return try_tests(tree, fault, tests or [fault.test])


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
        tests = arguments.tests or dict.fromkeys(fault.test for fault in faults.values() if isinstance(fault.test, str))
        status, detail = run_tests(tree, tests) if tests else (0, "")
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
