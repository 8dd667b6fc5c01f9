"""The private parts of DTensor that give it an op's sharding rule."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any


def register_sharding(op: Any, rule: Callable[..., Iterable[tuple[Sequence[Any], Sequence[Any]]]]) -> None:
    """Tells DTensor how an overload may be split along one axis of a mesh. This imports DTensor, which is slow.

    `rule` takes the op's arguments, with descriptions for tensors, and yields ways: the placements of the results, and
    those of the leading arguments. Tensors after those are replicated, and so may everything be.
    """
    from torch.distributed.tensor import DTensor, Replicate
    from torch.distributed.tensor._op_schema import OpSchema, OpStrategy, RuntimeSchemaInfo
    from torch.distributed.tensor._ops.utils import expand_to_full_mesh_op_strategy

    def strategy(call: OpSchema) -> OpStrategy:
        given: list[Any] = [
            item.strategies[0].output_spec if isinstance(item, OpStrategy) else item for item in call.args_schema
        ]
        given += [argument.default_value for argument in op._schema.arguments[len(given) :]]
        tensors = [at for at, item in enumerate(call.args_schema) if isinstance(item, OpStrategy)]
        count, whole = len(op._schema.returns), Replicate()
        ways: list[Any] = [
            [*results[:count], *(arguments[at] if at < len(arguments) else whole for at in tensors)]
            for results, arguments in [([whole] * count, []), *rule(*given)]
        ]
        return expand_to_full_mesh_op_strategy(call.get_mesh_from_args(), call, ways, input_index=count)

    # Every argument keys the cache of plans. torch's `register_sharding` leaves out those before the first integer, so
    # a call with an activation would get the plan of one without, and apply it to partial sums.
    key = RuntimeSchemaInfo(static_argnum=0)
    DTensor._op_dispatcher.sharding_propagator.register_op_strategy(op, strategy, key)
