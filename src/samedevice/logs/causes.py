"""What each known error usually comes from, in PyTorch's old wording and its new."""

from __future__ import annotations

import re
from typing import NamedTuple

from samedevice.logs.errors import Error


class Cause(NamedTuple):
    rule: str
    fix: str


_MISMATCH = re.compile(
    r"arguments are located on different GPUs|found at least two devices|(to|must) be on the same (device|GPU)"
    r"|Expected object of (device type|backend|type torch\.)|Expected tensor for .* to have the same device"
    r"|must be on the current device|not at the same device|indices should be either on cpu"
    r"|Input type \(torch\.(?P<gpu>cuda\.)?\w+\) and weight type \(torch\.(?(gpu)(?!cuda)|cuda)"
    r"|Tensor for .* is on CPU|expected device cuda"
)
_DOUBLE_WRAP = Cause("double-wrap", "wrap once, or use samedevice.DataParallel, which never nests")
_GUARD = Cause("missing-main-guard", 'put the work under if __name__ == "__main__", or use samedevice.DataLoader')
_PICKLE = Cause("unpicklable-for-spawn", "define it at the top level of a module, or use samedevice.DataLoader")
_MEAN = Cause("per-gpu-loss", "call .mean() on the loss first, or use samedevice.DataParallel")
_SET_DEVICE = "call torch.cuda.set_device(local_rank) at the start"
_HANGS = [
    Cause(
        "collective-mismatch", "make every rank run the same collectives, in the same order and with the same shapes"
    ),
    Cause("uneven-batches", "give every rank the same number of batches, or train inside model.join()"),
    Cause("missing-collective", "for work on one rank, use the unwrapped model and no collective"),
    Cause("missing-set-device", _SET_DEVICE),
]
_KNOWN: dict[str, list[Cause]] = {
    r"only one element tensors can be converted|a Tensor with \d+ elements cannot be converted to Scalar"
    r"|implicitly created only for scalar outputs|unsupported format string passed to Tensor": [_MEAN],
    r"module must have its parameters and buffers on device": [
        Cause("primary-device", "move the whole model to the first of device_ids before calling it")
    ],
    r"'\w*DataParallel' object (has no attribute|is not (subscriptable|iterable))"
    r"|has no attribute '(module|generate)'": [
        Cause("hidden-method", 'use getattr(model, "module", model), or samedevice.DataParallel or Accelerator')
    ],
    r"bootstrapping phase|freeze_support": [_GUARD],
    r"Can't (pickle|get) (local object|<function <lambda>|attribute)|cannot pickle": [_PICKLE],
    r"DataLoader worker \(pid(\(s\))? [\d, ]+\) exited unexpectedly": [_GUARD, _PICKLE],
    r"Duplicate GPU detected": [Cause("shared-gpu", _SET_DEVICE)],
    r"Watchdog caught collective|NCCL operations have failed or timed out|NCCL (communicator was aborted|timeout)"
    r"|Timed out waiting \d+ms|mismatch between collectives|Socket Timeout|wait timeout after": _HANGS,
    r'key\(s\) in state_dict: "module\.': [
        Cause("module-prefix", 'save and load getattr(model, "module", model), or use samedevice.DataParallel')
    ],
    r"Expected to have finished reduction": [
        Cause("unused-parameters", "remove or freeze what forward does not use, or pass find_unused_parameters=True")
    ],
    r"mark a variable ready only once": [Cause("marked-ready-twice", "checkpoint with use_reentrant=False")],
    r"No backend type associated with device type cpu|Tensors must be CUDA and dense": [
        Cause("cpu-tensor-in-collective", "put the tensor on this rank's GPU")
    ],
    r"Tensors must be contiguous": [Cause("collective-argument", "call .contiguous() on it first")],
    r"re-initialize CUDA in forked|CUDA error: initialization error": [
        Cause("cuda-after-fork", "keep the dataset on the CPU, and move each batch in the loop")
    ],
    r"can't convert (cuda:\d+ device type|CUDA) tensor to numpy": [Cause("gpu-to-numpy", "call .cpu() on it first")],
    r"invalid device ordinal|Invalid device id": [Cause("invalid-device", "count the visible GPUs from 0")],
    r"Attempting to deserialize object on": [Cause("map-location", "pass map_location to torch.load")],
    r"CUDA out of memory|CUDA error: out of memory": [
        Cause("out-of-memory", "use a smaller batch or model"),
        Cause("memory-on-other-gpu", "pass map_location to torch.load, and set each rank's device first"),
        Cause("models-pile-up", "call accelerator.free_memory() after each model that you prepare"),
    ],
    r"device-side assert triggered": [
        Cause("device-assert", "keep labels and token ids below the size of their layer")
    ],
    r"unsafe to autocast": [Cause("autocast-unsafe-loss", "drop the sigmoid, and use BCEWithLogitsLoss")],
    r"Attempting to unscale FP16 gradients": [Cause("fp16-gradients", "keep the trained weights in float32")],
    r"RNN backward can only be called in training mode": [
        Cause("rnn-eval-backward", "call model.train() before training")
    ],
    r"'lengths' argument should be a 1D CPU": [Cause("cpu-only-argument", "pass lengths.cpu()")],
    r"device type for generator but found": [Cause("generator-device", "pass generator=torch.Generator(device)")],
    r"cannot pin 'torch\.cuda": [Cause("pin-gpu-tensor", "drop pin_memory, or keep the dataset on the CPU")],
    r"Input tensor at index \d+ has invalid shape|Gather got an input of invalid size": [
        Cause("ungatherable-output", "pad every output to a size that does not depend on the replica's rows")
    ],
    r"'weight' must be 2-D|mixed torch\.Tensor and DTensor": [
        Cause("fsdp-outside-forward", "call the model through forward, or inside summon_full_params")
    ],
}
_IN_A_REPLICA = {
    r"^StopIteration": Cause(
        "replica-parameters", "take the device or dtype from an input, or use samedevice.DataParallel"
    ),
    r"missing \d+ required positional|more than 1 value per channel": Cause(
        "short-last-batch", "set drop_last=True, or use samedevice.DataParallel, which takes any batch size"
    ),
    r"Expected hidden(\[0\])? size": Cause(
        "wrong-split-axis", "put the batch on the dimension that DataParallel splits"
    ),
    r"Expected `len\(lengths\)`": Cause("unsplit-argument", "pass the lengths as a tensor"),
}
# These mostly tell of another process's failure, and count only if the log has nothing better.
_KNOCK_ON = re.compile(
    r"ChildFailedError|CalledProcessError|SignalException|ProcessExitedException|KeyboardInterrupt|BrokenPipeError|EOFError"
    r"|Connection (closed|reset)|remote process exited|ncclRemoteError|exited unexpectedly|queue\.Empty|Watchdog caught"
    r"|NCCL (operations have failed|communicator was aborted)|Socket Timeout|DistNetworkError|Timed out waiting"
)


def _of_mismatch(error: Error, log: str) -> list[Cause]:
    if re.search(r"cpu|torch\.(Float|Long|Half)Tensor|current device", error.message.partition("\n")[0], re.IGNORECASE):
        causes = [
            Cause("input-not-moved", "move the batch with .to(device)"),
            Cause("created-on-cpu", "pass device=x.device where a tensor is made"),
            Cause("plain-attribute", "register tensors with register_buffer, and modules with nn.ModuleList"),
            Cause("model-not-moved", "call model.to(device)"),
        ]
        prepared = Cause(
            "prepare-passthrough", "move tensors with .to(accelerator.device), or use samedevice.Accelerator"
        )
        return [prepared, *causes] if "accelerate" in log.lower() else causes[1:] if error.replicas else causes
    if error.replicas:
        return [
            Cause(
                "replica-uses-original", "call layers through self in an ordinary method, not a stored lambda or list"
            ),
            Cause("fixed-device-in-replica", "take the device from an input, as x.device"),
            _DOUBLE_WRAP,
        ]
    general = Cause("device-mismatch", "move one tensor to the other's device")
    return [general] if error.rank is None else [Cause("wrong-rank-device", _SET_DEVICE), general]


def of(error: Error, log: str) -> list[Cause]:
    """The likeliest first."""
    text = " ".join(f"{error.type.rpartition('.')[2]}: {error.message}".split())
    forwards = sum(each.function == "forward" and each.file.endswith("data_parallel.py") for each in error.frames)
    if error.replicas > 1 or forwards > 1:
        return [_DOUBLE_WRAP]
    if error.replicas and "module must have its parameters" in text:
        return [_DOUBLE_WRAP]
    for pattern, cause in _IN_A_REPLICA.items() if error.replicas else ():
        if re.search(pattern, text):
            return [cause]
    if any(each.function == "gather_map" for each in error.frames) and error.type.endswith(
        ("TypeError", "AssertionError")
    ):
        return [Cause("ungatherable-output", "return only GPU tensors from forward, in tuples, lists or dicts")]
    known = next((causes for pattern, causes in _KNOWN.items() if re.search(pattern, text)), None)
    return known or (_of_mismatch(error, log) if _MISMATCH.search(text) else [])


def is_knock_on(error: Error) -> bool:
    headline = f"{error.type}: {error.message.partition(chr(10))[0]}"
    return bool(_KNOCK_ON.search(headline)) and "Duplicate GPU" not in error.message
