"""AdamW for all of a model's parameters in one launch. A compiled step follows a schedule without compiling again."""

import torch

import tile_dsl
import tile_dsl.language as T


@tile_dsl.jit
def adamw(
    Params,
    Grads,
    Means,
    Squares,
    lr: T.float32,
    step: T.float32,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.01,
    chunk: int = 2048,
):
    """The lists have a tensor for each parameter. `lr` and `step`, which counts from 1, are floats or 0-d tensors."""
    Params: T.TensorList(Params.dtype)
    Grads: T.TensorList(Grads.dtype, like=Params)
    Means: T.TensorList(T.float32, like=Params)
    Squares: T.TensorList(T.float32, like=Params)
    with T.Kernel(Params.chunks(chunk), threads=256) as block:
        index, start = Params.locate(block, chunk)
        Param, Grad, Mean, Square = Params[index], Grads[index], Means[index], Squares[index]
        rate, correction = lr / (1 - T.pow(beta1, step)), T.rsqrt(1 - T.pow(beta2, step))
        for i in T.Parallel(chunk):  # past a tensor's end, loads give zero and stores do nothing
            grad = T.float32(Grad[start + i])
            mean = beta1 * Mean[start + i] + (1 - beta1) * grad
            square = beta2 * Square[start + i] + (1 - beta2) * grad * grad
            Mean[start + i], Square[start + i] = mean, square
            decayed = T.float32(Param[start + i]) * (1 - lr * weight_decay)
            Param[start + i] = decayed - rate * mean / (T.sqrt(square) * correction + eps)


def check_adamw(device, update=adamw, steps=3):
    params = [torch.randn(shape, device=device) for shape in [(70, 64), (5,), (), (0, 3), (2048,)]]
    means, squares = ([torch.zeros_like(param) for param in params] for _ in range(2))
    expected = [param.clone().requires_grad_() for param in params]
    optimizer = torch.optim.AdamW(expected, lr=0.1)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for step in range(1, steps + 1):
        for param in expected:
            param.grad = torch.randn_like(param)
        update(params, [param.grad for param in expected], means, squares, schedule.get_last_lr()[0], float(step))
        optimizer.step()
        schedule.step()
    torch.testing.assert_close(params, [param.detach() for param in expected], rtol=1e-4, atol=1e-4)
