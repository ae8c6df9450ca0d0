"""The long-lived process that owns a device, seen from outside. It is replaced when it is beyond use."""

from functools import cached_property
from typing import Any

from tunekit.errors import TunekitError
from tunekit.kernels.build.process import Child, ChildError
from tunekit.kernels.target import INTERPRETER, Target, target_at
from tunekit.table.gpus import device_count
from tunekit.tuning.check.cases import Case

_DEVICE_MODULE = "tunekit.tuning.workers.device"
_SETUP_S = 3600  # for work in which no variant runs


class Remote:
    """Calls the functions of `device` in the worker process, which starts now."""

    def __init__(self, device: int | str | None) -> None:
        if not (device is None or device == "cpu" or str(device).isdecimal()):
            raise TunekitError(f"a device is a GPU's number or 'cpu', not {device!r}")
        self._device = device
        self._start()

    @cached_property
    def target(self) -> Target:
        target: Target = self._greeting(0)
        return target

    @cached_property
    def versions(self) -> dict[str, str | None]:
        return dict(self._greeting(1))

    def call(self, function: str, *arguments: Any, timeout_s: float, module: str = _DEVICE_MODULE) -> Any:
        self._greeting(1)
        try:
            return self._child.call(f"{module}:{function}", *arguments, timeout_s=timeout_s)
        except ChildError:
            try:
                self._child.call(f"{_DEVICE_MODULE}:recover", timeout_s=timeout_s)
            except ChildError:
                self.close()
            raise

    def prepare(self, case: Case) -> None:
        """No variant runs in this, but an earlier one may have left damage: after a failure a new process tries."""
        for last in (False, True):
            try:
                self.call("prepare", case, timeout_s=_SETUP_S)
                return
            except ChildError as error:
                self.close()
                if last:
                    raise TunekitError(f"cannot set up the inputs and the reference: {error}") from None

    def close(self) -> None:
        """The next call starts a new process."""
        self._child.close()

    def _start(self) -> None:
        self._child = Child("worker")
        self._greetings: list[Any] = []
        self._child.post(f"{__name__}:_target", self._device)
        self._child.post(f"{__name__}:_open", self._device)

    def _greeting(self, index: int) -> Any:
        if not self._child.alive:
            self.close()
            self._start()
        try:
            while len(self._greetings) <= index:
                self._greetings.append(self._child.answer(_SETUP_S))
        except (ChildError, TunekitError) as error:
            self.close()
            raise TunekitError(f"the worker cannot start: {error}") from None
        return self._greetings[index]


def _ordinal(device: int | str | None) -> int | None:
    if device == "cpu" or (device is None and not device_count()):
        return None
    if (ordinal := int(device or 0)) >= device_count():
        raise TunekitError(f"there is no GPU {ordinal}: this machine shows {device_count()}")
    return ordinal


def _target(device: int | str | None) -> Target:
    return INTERPRETER if (ordinal := _ordinal(device)) is None else target_at(ordinal)


def _open(device: int | str | None) -> dict[str, str | None]:
    from tunekit.tuning.workers.device import start

    return start(_ordinal(device))
