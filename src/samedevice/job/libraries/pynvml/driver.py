"""NVML's functions, with the arguments and results that nvidia-ml-py gives them."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn

from samedevice import environment
from samedevice.cards import CUDA_VERSION
from samedevice.events.terms import Unsupported
from samedevice.job import sensors
from samedevice.job.errors import notes_on
from samedevice.job.frames import user_site
from samedevice.job.sensors import Gpu
from samedevice.job.state import job

_MILLI = 1000
_SAMPLING_US = 167_000


def _note_reading() -> None:
    """A monitor in the background only logs what it reads."""
    if threading.current_thread() is threading.main_thread() and user_site():
        job.unchecked(sensors.UNCHECKED)


def _gpus() -> list[Gpu]:
    if job.machine.installed:
        return sensors.gpus(job.machine.installed, job.machine.card)
    return sensors.gpus(int(os.environ[environment.GPUS]), environment.card())  # torch has not been imported


def _memory(gpu: Gpu, version: int | None = None) -> SimpleNamespace:
    used = gpu.used()
    reserved = {"version": version, "reserved": 0} if version else {}
    return SimpleNamespace(total=gpu.card.bytes, free=gpu.card.bytes - used, used=used, **reserved)


def _processes(gpu: Gpu) -> list[SimpleNamespace]:
    outside_mig = dict.fromkeys(("gpuInstanceId", "computeInstanceId"), 0xFFFFFFFF)
    return [SimpleNamespace(pid=found.pid, usedGpuMemory=found.bytes, **outside_mig) for found in gpu.processes()]


def _bus(gpu: Gpu) -> SimpleNamespace:
    return SimpleNamespace(busId=gpu.bus_id, busIdLegacy=gpu.bus_id[4:], domain=0, bus=gpu.number, device=0)


def _cuda_version() -> int:
    major, minor = map(int, CUDA_VERSION.split("."))
    return major * 1000 + minor * 10


def _properties() -> dict[str, Callable[..., object]]:
    return {
        "Index": lambda gpu: gpu.number,
        "MinorNumber": lambda gpu: gpu.number,
        "Name": lambda gpu: gpu.card.name,
        "UUID": lambda gpu: gpu.uuid,
        "Serial": lambda gpu: gpu.serial,
        **dict.fromkeys(("PciInfo", "PciInfo_v3"), _bus),
        "CudaComputeCapability": lambda gpu: gpu.card.capability,
        "ComputeMode": lambda gpu: 0,
        "PersistenceMode": lambda gpu: 1,
        "MigMode": lambda gpu: [0, 0],
        "MaxClockInfo": lambda gpu, type: sensors.MEGAHERTZ_MAX,
        **dict.fromkeys(("PowerManagementLimit", "EnforcedPowerLimit"), lambda gpu: sensors.WATTS_LIMIT * _MILLI),
    }


def _readings() -> dict[str, Callable[..., object]]:
    versions = ("", "_v2", "_v3")
    return {
        "MemoryInfo": _memory,
        **{f"ComputeRunningProcesses{version}": _processes for version in versions},
        **{f"GraphicsRunningProcesses{version}": lambda gpu: [] for version in versions},
        "UtilizationRates": lambda gpu: SimpleNamespace(gpu=0, memory=0),
        **dict.fromkeys(("EncoderUtilization", "DecoderUtilization"), lambda gpu: [0, _SAMPLING_US]),
        **dict.fromkeys(("Temperature", "TemperatureV"), lambda gpu, sensor: sensors.CELSIUS),
        "FanSpeed": lambda gpu: sensors.FAN_PERCENT,
        "PowerUsage": lambda gpu: sensors.WATTS * _MILLI,
        "TotalEnergyConsumption": lambda gpu: 0,
        **dict.fromkeys(("PerformanceState", "PowerState", "CurrentClocksThrottleReasons"), lambda gpu: 0),
        "ClockInfo": lambda gpu, type: sensors.MEGAHERTZ,
        "PcieThroughput": lambda gpu, counter: 0,
    }


class Driver:
    def __init__(self, pynvml: Any) -> None:
        self._pynvml = pynvml
        self._users = 0  # nvmlInit and nvmlShutdown come in pairs

    def _error(self, name: str) -> Exception:
        error: Exception = self._pynvml.NVMLError(getattr(self._pynvml, f"NVML_ERROR_{name}"))
        return error

    def _start(self, flags: int = 0) -> None:
        self._users += 1

    def _stop(self) -> None:
        self._users -= 1

    def _find(self, name: str | bytes) -> Gpu:
        if found := [gpu for gpu in _gpus() if gpu.is_called(os.fsdecode(name))]:
            return found[0]
        raise self._error("NOT_FOUND")

    def _by_index(self, index: int) -> Gpu:
        if index not in range(len(_gpus())):
            raise self._error("INVALID_ARGUMENT")
        return _gpus()[index]

    def _once_started(self, function: Callable[..., object]) -> Callable[..., object]:
        def call(*args: Any, **kwargs: Any) -> object:
            if not self._users:
                raise self._error("UNINITIALIZED")
            result = function(*args, **kwargs)
            gives_bytes = "nvmlLib" in vars(self._pynvml) and "convertStrBytes" not in vars(self._pynvml)
            return result.encode() if gives_bytes and isinstance(result, str) else result  # as old releases do

        return call

    def _of_a_device(self, query: Callable[..., object], is_reading: bool) -> Callable[..., object]:
        def call(handle: object, *args: Any, **kwargs: Any) -> object:
            if not isinstance(handle, Gpu):
                raise self._error("INVALID_ARGUMENT")
            if is_reading:
                _note_reading()
            return query(handle, *args, **kwargs)

        return call

    def functions(self) -> dict[str, Callable[..., object]]:
        started: dict[str, Callable[..., object]] = {
            "nvmlShutdown": self._stop,
            "nvmlSystemGetDriverVersion": lambda: sensors.DRIVER,
            "nvmlSystemGetNVMLVersion": lambda: f"12.{sensors.DRIVER}",
            **{f"nvmlSystemGetCudaDriverVersion{version}": _cuda_version for version in ("", "_v2")},
            "nvmlDeviceGetCount": lambda: len(_gpus()),
            "nvmlDeviceGetHandleByIndex": self._by_index,
            **{f"nvmlDeviceGetHandleBy{key}": self._find for key in ("UUID", "PciBusId", "Serial")},
            **{f"nvmlDeviceGet{name}": self._of_a_device(query, False) for name, query in _properties().items()},
            **{f"nvmlDeviceGet{name}": self._of_a_device(query, True) for name, query in _readings().items()},
        }
        always = dict.fromkeys(("nvmlInit", "nvmlInitWithFlags"), self._start)
        return {**always, **{name: self._once_started(function) for name, function in started.items()}}

    def missing_function(self, name: str) -> Callable[..., NoReturn]:
        """Real GPUs lack many of NVML's features too, so programs are used to this error."""

        def refuse(*args: Any, **kwargs: Any) -> NoReturn:
            _note_reading()
            error = self._error("NOT_SUPPORTED")
            notes_on(error).unsupported = Unsupported(f"NVML's {name}", "skip that call for the rehearsal")
            raise error

        return refuse

    def missing_attribute(self, name: str) -> Callable[..., NoReturn]:
        if name.startswith(("nvmlDevice", "nvmlSystem")):
            return self.missing_function(name)
        error = AttributeError(f"samedevice's substitute for pynvml has no attribute {name!r}")
        notes_on(error).unsupported = Unsupported(f"pynvml.{name}", "install nvidia-ml-py")
        raise error


class MissingFunctions:
    """It lies where the package keeps libnvidia-ml, and gets the calls that `Driver.functions` does not answer."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        return self._driver.missing_function(name)
