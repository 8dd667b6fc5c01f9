"""The fuzzer's programs. Each has only a few blocks, so many copies of it run side by side, on tensors of their own."""

import torch

from tests.fuzz.generate import generate
from tests.fuzz.harness import compiled, initial_values, parse, storage_for, view_of

from .trials import Trial, bits

_ALIGNMENT = 256  # elements between the starts of two copies


def fuzzed(bench, seed):
    source, expected = generate(seed)
    _, function, call = parse(source)
    kernel, copies = bench.settings.enter_context(compiled(source)), bench.size(64, 2)

    def repeated(about, values):
        storage = storage_for(about, values)
        padded = torch.nn.functional.pad(bits(storage), (0, -len(storage) % _ALIGNMENT))
        return padded.to(bench.device).repeat(copies, 1).view(storage.dtype)

    tensors = call["tensors"]
    initial = {name: repeated(about, initial_values(name, about)) for name, about in tensors.items()}
    memory = {name: rows.clone() for name, rows in initial.items()}

    def launch_for(copy):
        arguments = dict(call["scalars"])
        for name, about in tensors.items():
            view, rows = view_of(memory[name], about), memory[name]
            arguments[name] = rows.as_strided(view.shape, view.stride(), view.storage_offset() + copy * rows.stride(0))
        return lambda: kernel.launch(*(arguments[parameter.arg] for parameter in function.args.args))

    launch_all = side_by_side([launch_for(copy) for copy in range(copies)], bench.device)

    def run():
        for name, rows in memory.items():
            rows.copy_(initial[name])
        launch_all()
        return [rows.clone() for rows in memory.values()]

    return Trial(run, lambda: [repeated(about, expected[name]) for name, about in tensors.items()])


def side_by_side(launches, device):
    """On a GPU, they become the branches of a graph: the host alone could not start them fast enough to overlap."""
    if device == "cpu":
        return lambda: [launch() for launch in launches]
    launches[0]()  # loads the kernel
    graph, streams = torch.cuda.CUDAGraph(), [torch.cuda.Stream() for _ in range(16)]
    with torch.cuda.graph(graph):
        trunk = torch.cuda.current_stream()
        for stream in streams:
            stream.wait_stream(trunk)
        for number, launch in enumerate(launches):
            with torch.cuda.stream(streams[number % len(streams)]):
                launch()
        for stream in streams:
            trunk.wait_stream(stream)
    return graph.replay
