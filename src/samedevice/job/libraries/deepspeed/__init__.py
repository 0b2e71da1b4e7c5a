"""DeepSpeed runs its own code. Its compiled optimizers are replaced, and its engine is observed."""

from __future__ import annotations

import sys
from typing import Any

from samedevice.events.terms import Unsupported
from samedevice.job.errors import stop_at
from samedevice.job.hooks import after, around
from samedevice.job.imports import after_import
from samedevice.job.library import Library
from samedevice.job.patching import supply
from samedevice.job.state import job

_OTHER_HOSTS = Unsupported("other hosts for DeepSpeed's launcher", "rehearse on one node, with --hostfile /dev/null")
_WITHOUT_OP = "switch that feature off in the DeepSpeed config for the rehearsal"


def _replace_compiler(builder: Any) -> None:
    import torch

    from samedevice.job.libraries.deepspeed import optimizers

    version = tuple(map(int, str(torch.version.cuda).split(".")[:2]))
    supply(builder, installed_cuda_version=lambda *args, **kwargs: version)

    @around(builder.OpBuilder, "load")
    def load(original: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
        stand_in = optimizers.STAND_INS.get(op.name)
        return stand_in() if stand_in else stop_at(Unsupported(f"DeepSpeed's compiled op {op.name}", _WITHOUT_OP))()


def _watch_engine(module: Any) -> None:
    import torch.distributed as dist

    from samedevice.job import entry_points
    from samedevice.job.observers import sharding
    from samedevice.job.observers.silent import replicas

    @after(module.DeepSpeedEngine, "__init__")
    def on_made(result: None, engine: Any, /, *args: Any, **kwargs: Any) -> None:
        if group := engine.data_parallel_group:  # the program may also call the bare model
            ranks = tuple(dist.get_process_group_ranks(group))
            job.lasting[replicas.Shared].update({engine: ranks, engine.module: ranks})
        if engine.optimizer is not engine.basic_optimizer or engine.zero_optimization():
            sharding.note(engine.module, None)  # the optimizer holds flat copies, and ZeRO gives each rank a part

    @around(module.DeepSpeedEngine, "_configure_optimizer")
    def configure(original: Any, *args: Any, **kwargs: Any) -> Any:
        with entry_points.no_step():
            return original(*args, **kwargs)

    @around(module.DeepSpeedEngine, "_take_model_step")
    def step(original: Any, *args: Any, **kwargs: Any) -> Any:
        with entry_points.one_step():
            return original(*args, **kwargs)


def _watch_partitioning(module: Any) -> None:
    from samedevice.job.libraries.deepspeed import partitions

    partitions.install(module)


def _stay_on_this_host(runner: Any) -> None:
    """With a hostfile, the launcher would start the job on the real cluster, over ssh."""

    @around(runner, "fetch_hostfile")
    def fetch_hostfile(original: Any, *args: Any, **kwargs: Any) -> Any:
        hosts = original(*args, **kwargs)
        return stop_at(_OTHER_HOSTS)() if hosts and "--no_ssh" not in sys.argv else hosts

    supply(sys.modules["deepspeed.launcher.multinode_runner"].MultiNodeRunner, __init__=stop_at(_OTHER_HOSTS))


def _watch() -> None:
    after_import("deepspeed.ops.op_builder.builder", _replace_compiler)
    after_import("deepspeed.runtime.engine", _watch_engine)
    after_import("deepspeed.runtime.zero.partition_parameters", _watch_partitioning)
    after_import("deepspeed.launcher.runner", _stay_on_this_host)


def _keep_one_process(gpus: int) -> None:
    def change(arguments: Any, *args: Any, **kwargs: Any) -> None:
        arguments.num_gpus, arguments.include, arguments.exclude = 1, "", ""

    after_import("deepspeed.launcher.runner", lambda runner: after(runner, "parse_args")(change))


LIBRARY = Library(
    watch=_watch,
    keep_one_process=_keep_one_process,
    runs=True,
    unsupported=Unsupported("DeepSpeed", "install it, which needs no compiler and no GPU"),
    is_framework=True,
)
