"""Stand-ins for the extension modules that DeepSpeed would compile for its optimizers."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from samedevice.events.terms import Unsupported
from samedevice.job.errors import stop_at
from samedevice.job.gpus.stand_ins.launches import kernel, require_one_gpu
from samedevice.job.state import job

_ON_CPU = "expected input to be on cuda"


def _adam(
    tensors: tuple[Tensor, ...],
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    step: int,
    is_decoupled: bool,
    corrects_bias: bool,
    decay: float,
) -> None:
    gradient, weight, mean, square = (tensor.float() for tensor in tensors)
    if not is_decoupled:
        gradient = gradient + decay * weight
    mean, square = mean.lerp(gradient, 1 - beta1), square.lerp(gradient.square(), 1 - beta2)
    first, second = (1 - beta**step if corrects_bias else 1 for beta in (beta1, beta2))
    update = mean / first / ((square / second).sqrt() + eps) + (decay * weight if is_decoupled else 0)
    _store(tensors[1:], weight - lr * update, mean, square)


def _lion(tensors: tuple[Tensor, ...], lr: float, beta1: float, beta2: float, decay: float) -> None:
    gradient, weight, mean = (tensor.float() for tensor in tensors)
    direction = (mean.lerp(gradient, 1 - beta1) > 0) * 2 - 1
    _store(tensors[1:], weight * (1 - lr * decay) - lr * direction, mean.lerp(gradient, 1 - beta2))


def _store(targets: tuple[Tensor, ...], *values: Tensor) -> None:
    """A kernel's writes are unknown to autograd."""
    for target, value in zip(targets, values, strict=True):
        target.data.copy_(value)


def _by_weight(lists: list[list[Tensor]]) -> list[tuple[Tensor, ...]]:
    groups = list(zip(*lists, strict=True))
    for gradient, weight, *_ in groups:
        require_one_gpu(_ON_CPU, weight=weight, gradient=gradient)
    return groups


class _Extension:
    def __init__(self) -> None:
        job.unchecked(f"DeepSpeed's {type(self).__name__.lstrip('_')} kernel: plain PyTorch stood in for it")

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("__"):
            raise AttributeError(name)
        if name.startswith(("create_", "destroy_")):  # each update gets the settings again
            return lambda *args: 0
        return stop_at(Unsupported(f"DeepSpeed's compiled {name}", "rehearse with the plain Adam of its config"))


class _FusedAdam(_Extension):
    @kernel
    def multi_tensor_adam(self, chunk_size: int, skip: Tensor, lists: list[list[Tensor]], *settings: Any) -> None:
        for tensors in _by_weight(lists):
            _adam(tensors, *settings)


class _CPUAdam(_Extension):
    _is_decoupled = True

    def create_adam(self, number: int, *settings: Any) -> None:
        self._is_decoupled = settings[5]

    @kernel
    def adam_update(self, number: int, step: int, *arguments: Any) -> None:
        lr, beta1, beta2, eps, decay, corrects_bias, weight, gradient, mean, square, *scale = arguments
        tensors = gradient.float() * math.prod(scale), weight, mean, square
        _adam(tensors, lr, beta1, beta2, eps, step, self._is_decoupled, corrects_bias, decay)

    adam_update_scaled = adam_update

    def adam_grad_scale_supported(self) -> bool:
        return True

    def adam_copy_supported(self) -> bool:
        """DeepSpeed then copies the weights itself, as it does on a CPU without AVX-512."""
        return False


class _FusedLion(_Extension):
    @kernel
    def multi_tensor_lion(self, chunk_size: int, skip: Tensor, lists: list[list[Tensor]], *settings: Any) -> None:
        lr, beta1, beta2, _, decay = settings
        for tensors in _by_weight(lists):
            _lion(tensors, lr, beta1, beta2, decay)


class _CPULion(_Extension):
    @kernel
    def lion_update(self, number: int, step: int, *arguments: Any) -> None:
        *settings, weight, gradient, mean = arguments
        _lion((gradient, weight, mean), *settings)


class _CPUAdagrad(_Extension):
    @kernel
    def adagrad_update(self, number: int, step: int, lr: float, eps: float, decay: float, *tensors: Tensor) -> None:
        weight, gradient, total = (tensor.float() for tensor in tensors)
        gradient = gradient + decay * weight
        total = total + gradient.square()
        _store(tensors[::2], weight - lr * gradient / (total.sqrt() + eps), total)


class _FusedLamb(_Extension):
    @kernel
    def lamb(self, weight: Tensor, copy: Tensor, mean: Tensor, square: Tensor, gradient: Tensor, *rest: Any) -> Tensor:
        lr, beta1, beta2, most, least, eps, scale, step, eps_is_outside, corrects_bias, decay = rest
        require_one_gpu("{} must be a CUDA tensor", p=weight, g=gradient)
        gradient = gradient.to(mean.dtype) / scale
        _store((mean, square), mean.lerp(gradient, 1 - beta1), square.lerp(gradient.square(), 1 - beta2))
        update = mean / (square.sqrt() + eps if eps_is_outside else (square + eps).sqrt()) + decay * weight
        size, length = weight.norm(), update.norm()
        trust: Tensor = (size / length).clamp(least, most) if size and length else size.new_ones(())
        correction = math.sqrt(1 - beta2**step) / (1 - beta1**step) if corrects_bias else 1
        updated = weight - lr * correction * trust * update
        for target in (weight, copy) if copy.numel() else (weight,):
            _store((target,), updated)
        return trust.reshape(1)


STAND_INS: dict[str, type[_Extension]] = {
    "fused_adam": _FusedAdam,
    "cpu_adam": _CPUAdam,
    "fused_lion": _FusedLion,
    "cpu_lion": _CPULion,
    "cpu_adagrad": _CPUAdagrad,
    "fused_lamb": _FusedLamb,
}
