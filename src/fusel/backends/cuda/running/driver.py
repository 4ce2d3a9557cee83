"""The CUDA driver, through `cuda-bindings`, with its status codes turned into exceptions."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any

from fusel.backends.cuda.nvptx import OLDEST_CAPABILITY
from fusel.errors import ExecutionError, UnsupportedError

_OLDEST_VERSION = 13_000  # That the bindings and cuBLAS are for.


class DriverError(ExecutionError):
    def __init__(self, function: str, status: str) -> None:
        super().__init__(f"{function} failed with {status}")
        self.status = status


def load_bindings() -> Any:
    return import_module("cuda.bindings.driver")


class Driver:
    """One GPU's primary context, which fusel so shares with JAX and other libraries."""

    def __init__(self, ordinal: int) -> None:
        try:
            self.api = load_bindings()
        except ImportError:
            raise _unavailable("cuda-bindings is not installed; run: pip install 'fusel[cuda]'") from None
        try:
            self("cuInit", 0)
        except DriverError as error:
            is_absent = error.status == "CUDA_ERROR_NO_DEVICE"
            raise _unavailable("this machine has no NVIDIA GPU" if is_absent else str(error)) from None
        except RuntimeError:  # How the bindings say that they cannot load the library.
            raise _unavailable("this machine has no NVIDIA driver") from None
        if (version := self("cuDriverGetVersion")) < _OLDEST_VERSION:
            raise _unavailable(
                f"the NVIDIA driver is for CUDA {version // 1000}.{version % 1000 // 10}, "
                f"and fusel needs one for CUDA {_OLDEST_VERSION // 1000}"
            )
        if ordinal >= (count := self("cuDeviceGetCount")):
            raise _unavailable(f"there is no GPU {ordinal}; this machine has {count}")
        device, names = self("cuDeviceGet", ordinal), self.api.CUdevice_attribute
        major = self("cuDeviceGetAttribute", names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
        minor = self("cuDeviceGetAttribute", names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
        if (major, minor) < OLDEST_CAPABILITY:
            needed = ".".join(map(str, OLDEST_CAPABILITY))
            raise _unavailable(
                f"GPU {ordinal} has compute capability {major}.{minor}, and fusel needs {needed}"
            )
        self._context = self("cuDevicePrimaryCtxRetain", device)

    def __call__(self, function: str, *arguments: object) -> Any:
        """The function's one output, if it has any."""
        status, *outputs = getattr(self.api, function)(*arguments)
        if status != self.api.CUresult.CUDA_SUCCESS:
            raise DriverError(function, status.name)
        return outputs[0] if outputs else None

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make the context this thread's. The thread may be a user's, which gets its own back afterwards."""
        self("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self.api.cuCtxPopCurrent()

    def release(self, function: str, handle: object) -> None:
        """Destroy something, from any thread. A context that has failed has nothing left to destroy."""
        with suppress(DriverError), self.current():
            self(function, handle)

    def allocations(self, addresses: Iterable[int]) -> Iterator[object]:
        """What tells each address's allocation from any that had the address before it."""
        attribute = self.api.CUpointer_attribute.CU_POINTER_ATTRIBUTE_BUFFER_ID
        for address in addresses:
            try:
                yield address and int(self("cuPointerGetAttribute", attribute, address))
            except DriverError:
                yield object()

    def release_with(self, owner: object, function: str, handle: object) -> None:
        weakref.finalize(owner, self.release, function, handle).atexit = False


def _unavailable(reason: str) -> UnsupportedError:
    return UnsupportedError(f"cannot use the device 'cuda': {reason}")
