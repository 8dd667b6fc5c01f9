"""The tuner picks the fastest right candidate, whatever the others do."""

import os
import signal
import time

import pytest
import torch
from tunable_kernels import (
    FAST,
    SIZE,
    SLOW,
    accumulate,
    double_program,
    flawed,
    statuses,
    tuned_double,
    tuned_factory,
    values,
)

import tile_dsl
import tile_dsl.language as T
from tile_dsl import TileError
from tile_dsl.autotuner import AutoTuner, set_autotune_inputs
from tile_dsl.autotuner.workers import in_processes
from tile_dsl.targets import selection

pytestmark = pytest.mark.backends("cpu", "cuda")


def twice(x):
    return 2 * x


def test_an_eager_kernel_runs_its_fastest_configuration(device, capsys):
    kernel, x = tuned_double([SLOW, FAST]), values(device)
    torch.testing.assert_close(kernel(x), 2 * x)
    assert "compiling" in capsys.readouterr().err
    compiled = kernel.compile(x)
    assert compiled.config == FAST and compiled.latency > 0 and compiled.ref_latency is None
    slow, fast = kernel.tune(x).trials
    assert slow.latency > fast.latency


def test_a_factory_gives_a_kernel_that_knows_its_configuration(device):
    seen, x = [], values(device)
    factory = tuned_factory(lambda size: seen.append(size) or [SLOW, FAST], ref_prog=twice)
    state = torch.get_rng_state()
    kernel = factory(SIZE)
    assert torch.equal(state, torch.get_rng_state())
    assert kernel.get_tuner_result() == {"config": FAST, "latency": kernel.latency, "ref_latency": kernel.ref_latency}
    assert kernel.ref_latency > 0 and factory(SIZE) is kernel and seen == [SIZE]
    torch.testing.assert_close(kernel(x), 2 * x)


def test_the_tuner_as_an_object(device):
    x, given = values(device), []
    tuner = AutoTuner.from_kernel(lambda turns: double_program(SIZE, turns), [SLOW, FAST | {"pass_configs": {}}])
    with set_autotune_inputs(x):
        tuner.set_compile_args(out_idx=[-1], target="auto").set_profile_args(
            ref_prog=lambda x: given.append(x) or 2 * x
        )
    result = tuner.run(warmup=1, rep=2)
    assert result.config["turns"] == 1 and result.kernel.latency == result.latency and result.ref_latency > 0
    assert given[0].data_ptr() == x.data_ptr() and "program" in result.libcode
    torch.testing.assert_close(result.kernel(x), 2 * x)


@pytest.mark.parametrize("flaw", ["wrong", "skips the last"])
@pytest.mark.parametrize("check", [{"ref_prog": twice}, {"reference": twice}, {}], ids=["ref_prog", "jit", "agreement"])
def test_a_fast_wrong_candidate_is_never_chosen(device, flaw, check):
    result = tuned_double([flawed(flaw), SLOW, SLOW | {"flaw": ""}], **check).tune(values(device))
    assert statuses(result) == ["wrong", "measured", "measured"] and result.config["turns"] == SLOW["turns"]


def test_integers_must_agree_exactly(device):
    @tile_dsl.autotune(configs=[{"slip": 1, "threads": 128}, {"slip": 0, "threads": 128}, {"slip": 0, "threads": 64}])
    @tile_dsl.jit
    def numbered(X, slip: int = 0, threads: int = 128):
        X: T.Tensor((128,), T.int32)
        Y = T.empty((128,), T.int32)
        with T.Kernel(1, threads=threads):
            for i in T.Parallel(128):
                Y[i] = X[i] + slip
        return Y

    result = numbered.tune(torch.arange(1000, 1128, dtype=torch.int32, device=device))
    assert statuses(result) == ["wrong", "measured", "measured"]


def test_a_tie_between_results_is_told_and_not_recorded(folder):
    with pytest.warns(RuntimeWarning, match="different results.*ref_prog"):
        assert tuned_double([SLOW, flawed("wrong")]).tune(values()).config == SLOW
    assert not folder.exists()


def test_checks_can_be_replaced_or_skipped():
    def wants_one_more(results, expected):
        torch.testing.assert_close(results[0], expected[0] + 1)

    configs = [SLOW, flawed("wrong")]
    assert tuned_double(configs, ref_prog=twice, skip_check=True).tune(values()).config == configs[1]
    result = tuned_double(configs, ref_prog=twice, manual_check_prog=wants_one_more).tune(values())
    assert statuses(result) == ["wrong", "measured"]


def test_refused_and_faulting_candidates_are_passed_over(device):
    x = values(device)
    kernel = tuned_double([flawed("refused"), flawed("faults"), SLOW, flawed("faults"), FAST])
    result = kernel.tune(x)
    assert statuses(result) == ["refused", "faulted", "measured", "faulted", "measured"] and result.config == FAST
    assert "this size is not allowed" in result.trials[0].reason
    torch.testing.assert_close(kernel(x), 2 * x)


def test_a_candidate_that_never_ends_is_stopped():
    x, hanging = values(), flawed("hangs")
    kernel = tuned_double([hanging, FAST], timeout=1.5)
    with tile_dsl.compile_ahead():  # so that only running them is held to the timeout
        kernel(x, **hanging), kernel(x, **FAST)
    result = kernel.tune(x)
    assert statuses(result) == ["timed out", "measured"] and "Running it" in result.trials[0].reason


def test_a_build_that_crashes_or_hangs_costs_only_itself():
    tasks = [lambda: os.kill(os.getpid(), signal.SIGKILL), lambda: time.sleep(60), lambda: 1 / 0, os.getpid]
    results = dict(in_processes(lambda task: task(), tasks, processes=2, seconds=2))
    assert [results[task].status for task in tasks[:3]] == ["faulted", "timed out", "refused"]
    assert isinstance(results[os.getpid], int) and results[os.getpid] != os.getpid()


def test_when_nothing_works_each_reason_is_given():
    with pytest.raises(TileError, match=r"(?s)None of the 2 .*not allowed.*1000 elements differ.*test_tuner_choices"):
        tuned_double([flawed("refused"), flawed("wrong")], ref_prog=twice)(values())


@pytest.mark.parametrize("reference", [None, lambda x, y: y + 2 * x, lambda x, y: y.add_(2 * x).sum() and None])
def test_tuning_leaves_written_arguments_alone(device, reference):
    x, y = values(device), torch.ones(SIZE, device=device)
    with set_autotune_inputs([x, y]):
        factory = tuned_factory([SLOW, FAST], out_idx=None, ref_prog=reference)
        result = factory.tune(SIZE, flaw="adds")
    assert statuses(result) == ["measured"] * 2 and torch.equal(y, torch.ones_like(y))
    result.kernel(x, y)
    torch.testing.assert_close(y, 1 + 2 * x)


def test_the_first_call_of_an_in_place_kernel_equals_one_plain_run(device):
    kernel = tile_dsl.autotune(configs=[FAST], rep=3)(tile_dsl.jit(accumulate))
    x, y = values(device), torch.ones(SIZE, device=device)
    torch.compile(kernel, backend="aot_eager", fullgraph=True)(x, y)
    torch.testing.assert_close(y, 1 + 2 * x)


def test_a_written_argument_is_checked():
    with pytest.raises(TileError, match="elements differ"):
        tuned_factory([FAST], out_idx=None, ref_prog=lambda x, y: y.copy_(2 * x).sum() and None)(SIZE, flaw="adds")


def test_passing_a_tuned_parameter_skips_the_search(folder):
    x = values()
    torch.testing.assert_close(tuned_double([SLOW | {"flaw": ""}])(x, flaw="wrong"), 2 * x + 1)
    assert tuned_factory([SLOW, FAST])(SIZE, 1).latency is None and not folder.exists()


def test_dynamic_sizes_share_a_search_up_to_a_power_of_two(folder):
    kernel = tuned_double([FAST])
    for size, records in [(1000, 1), (1024, 1), (513, 1), (512, 2)]:
        x = values(size=size)
        torch.testing.assert_close(kernel(x), 2 * x)
        assert len(list(folder.rglob("*.json"))) == records


def test_a_choice_made_on_empty_tensors_serves_no_other_size():
    kernel = tuned_double([flawed("wrong")], ref_prog=twice)
    assert kernel(values(size=0)).shape == (0,)
    with pytest.raises(TileError, match="2 elements differ"):
        kernel(torch.zeros(2))


def test_starred_arguments_get_searches_of_their_own(folder):
    @tile_dsl.autotune(configs=[FAST], rep=1)
    @tile_dsl.jit(out_idx=-1)
    def joined(*sizes, turns):
        return double_program(sum(sizes), turns)

    assert joined(SIZE).config == joined(SIZE - 1, 1).config == FAST
    assert len(list(folder.rglob("*.json"))) == 2


def test_autocast_leaves_the_reference_its_precision():
    kernel = tuned_double([FAST], ref_prog=lambda x: x @ (2 * torch.eye(SIZE)), rtol=1e-5, atol=0)
    with torch.autocast("cpu"):
        assert statuses(kernel.tune(values())) == ["measured"]


def test_cpu_tensors_are_tuned_beside_a_gpu_that_is_too_old(monkeypatch):
    def too_old(ordinal):
        raise TileError("sm_75 is too old")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(selection, "gpu_target", too_old)
    assert tuned_double([FAST]).compile(values()).config == FAST


def test_parameters_can_be_kept_from_causing_a_search(folder):
    factory = tuned_factory([FAST], out_idx=None, do_not_specialize=["flaw"])
    assert factory(SIZE, flaw="adds") is not factory(SIZE, flaw="") and factory(SIZE, flaw="").config == FAST
    assert len(list(folder.rglob("*.json"))) == 1


def test_a_placeholder_for_a_tuned_parameter_is_replaced(folder):
    assert tuned_factory([FAST], out_idx=None, do_not_specialize=list(SLOW))(SIZE, **SLOW).config == FAST


def test_nothing_is_measured_during_precompilation(folder):
    kernel, x = tuned_double([SLOW, FAST]), values()
    with tile_dsl.compile_ahead():
        kernel(x)
    assert not folder.exists() and kernel.compile(x).config == FAST


@pytest.mark.backends("cuda")
def test_a_first_call_in_a_graph_capture_does_not_tune(device, folder):
    kernel, x, graph = tuned_double([SLOW, FAST]), values(device), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = kernel(x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(y, 2 * x)
    assert not folder.exists() and kernel.compile(x).config == FAST


def test_tuned_kernels_are_ops(device, folder):
    kernel, factory = tuned_double([flawed("refused"), SLOW, FAST], reference=twice), tuned_factory([SLOW, FAST])
    x = values(device).requires_grad_()
    y = torch.compile(lambda x: kernel(x) + factory(SIZE)(x.detach()), backend="aot_eager", fullgraph=True)(x)
    y.sum().backward()
    torch.testing.assert_close((y, x.grad), (4 * x, torch.full_like(x, 2)))
    assert len(list(folder.rglob("*.json"))) == 2 and kernel.compile(x).config == FAST
    assert kernel(torch.empty(5, device="meta")).shape == (5,)
    torch.testing.assert_close(kernel.op(x), 2 * x)
    torch.testing.assert_close(torch.autograd.grad(kernel(x).sum(), x)[0], x.grad)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tuned_double([]), "nothing to choose from"),
        (lambda: tuned_double({"turns": [1, 2]}), "list of dicts"),
        (lambda: tuned_double([{"turn": 1}]), "`turn`, which is not a compile-time parameter of `double`"),
        (lambda: tuned_double([FAST], ref_prg=twice), "no option `ref_prg`"),
        (lambda: tuned_double([FAST], timeout=-1), "`timeout` is -1"),
        (lambda: tuned_double([FAST], do_not_specialize="Z"), "`Z`, which is not a parameter"),
        (lambda: tile_dsl.autotune(configs=[FAST])(double_program), "`@tile_dsl.jit` directly below"),
        (lambda: tuned_double([FAST])(), "`X` is missing"),
        (lambda: tuned_double([FAST])(3), "must be a tensor"),
        (lambda: tuned_double([FAST]).compile(), "size N is dynamic"),
        (lambda: tuned_double([FAST], supply_prog=lambda params: [])(values()), "given 0 inputs.*takes 1: X"),
    ],
)
def test_misuse_is_explained(call, message):
    with pytest.raises(TileError, match=message):
        call()


def test_memory_that_cannot_be_restored_is_not_written_unasked():
    @tile_dsl.autotune(configs=[{"threads": 32}])
    @tile_dsl.jit
    def bump(Table: T.Tensor((1,), T.int64), threads: int):
        with T.Kernel(1, threads=threads):
            Y = T.make_tensor(Table[0], (8,))
            for i in T.Parallel(8):
                Y[i] += 1

    y = torch.zeros(8)
    with pytest.raises(TileError, match="(?s)writes at addresses.*skip_check"):
        bump(torch.tensor([y.data_ptr()]))
    assert not y.any()


def test_pointers_and_scalars_are_tuned_on_the_given_arguments(device):
    @tile_dsl.autotune(configs=[{"threads": 32}], ref_prog=lambda x, y, count: y[:count].fill_(1).sum() and None, rep=1)
    @tile_dsl.jit
    def exponentials(threads):
        @T.prim_func
        def program(x: T.ptr, y: T.ptr, count: T.int32):
            X, Y = T.make_tensor(x, (count,)), T.make_tensor(y, (count,))
            with T.Kernel(1, threads=threads):
                for i in T.Parallel(count):
                    Y[i] = T.exp(X[i])

        return program

    with set_autotune_inputs(torch.zeros(4, 4, device=device), torch.zeros(20, device=device), 10):
        assert statuses(exponentials.tune()) == ["measured"]
