"""Stand-ins for `cuda.bindings.driver` and cuBLAS, whose work runs on the emulated machine.

Streams are as lazy as CUDA allows: work runs only when something waits for it, so a missing event or
synchronisation gives wrong results. Enumerations and handle types are those of the installed bindings.
"""

import ctypes
import itertools
import threading
from collections import Counter
from dataclasses import dataclass, field
from functools import partial, wraps

import numpy as np
from cuda.bindings import driver as real
from support.gpu.machine import KernelFault, Machine

from fusel.hlo.module import post_order

Status = real.CUresult


class _Failure(Exception):
    pass


@dataclass(eq=False)
class _Work:
    action: object
    after: list
    capture: list | None  # All the work of the capture that this belongs to.
    is_done: bool = False


@dataclass(eq=False)
class _Stream:
    tail: list = field(default_factory=list)
    capture: list | None = None
    before_capture: list = field(default_factory=list)
    is_invalidated: bool = False


def _api(method):
    """A function that returns its status and then its output, and that needs a current context."""

    @wraps(method)
    def call(self, *arguments):
        name = method.__name__
        with self.lock:
            self.calls[name] += 1
            self.examples.setdefault(name, arguments)
            try:
                if status := self.failures.pop(name, None) or self.sticky_failure:
                    raise _Failure(status)
                if not name.startswith(("cuInit", "cuDriver", "cuDevice", "cuCtx")):
                    self.require_context()
                output = method(self, *arguments)
            except _Failure as failure:
                return failure.args[0], None
        return (Status.CUDA_SUCCESS,) if output is None else (Status.CUDA_SUCCESS, output)

    return call


class FakeDriver:
    """Put a status in `failures` to make a function's next call return it. Under "capture", it stands for
    another thread that synchronises the context during the next capture.
    """

    def __init__(self):
        self.machine, self.lock, self.capability = Machine(), threading.RLock(), (9, 0)
        self.calls, self.examples, self.failures = Counter(), {}, {}
        self.sticky_failure, self.version = None, 13_000
        self.generation = 0  # Adding to it makes every allocation another one at the same address.
        self.objects, self._numbers, self._contexts = {}, itertools.count(16), Counter()

    def __getattr__(self, name):
        if not name.startswith("CU"):
            raise AttributeError(name)
        return getattr(real, name)

    def require_context(self):
        assert self._contexts[threading.get_ident()] > 0, "this thread has no current context"

    def _create(self, kind, value):
        self.objects[number := next(self._numbers)] = kind, value
        return kind(number)

    def find(self, kind, handle):
        actual, value = self.objects[int(handle)]
        assert actual is kind
        return value

    def _destroy(self, kind, handle):
        self.find(kind, handle)
        del self.objects[int(handle)]

    def queue(self, handle, action):
        stream = self.find(real.CUstream, handle)
        if stream.capture is not None and self.failures.pop("capture", None):
            for each in self._capturing(stream.capture):
                each.is_invalidated = True
        if stream.is_invalidated:
            raise _Failure(Status.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)
        stream.tail = [_Work(action, stream.tail, stream.capture)]
        if stream.capture is not None:
            stream.capture += stream.tail

    def _capturing(self, capture):
        streams = (value for kind, value in list(self.objects.values()) if kind is real.CUstream)
        return [stream for stream in streams if stream.capture is capture]

    def _finish(self, tail):
        for work in post_order(tail[::-1], lambda work: () if work.is_done else work.after[::-1]):
            assert work.capture is None, "captured work cannot be waited for"
            try:
                if not work.is_done:
                    work.action()
            except KernelFault as fault:
                print(f"the emulator found {fault}")  # A status has no room for it.
                self.sticky_failure = Status.CUDA_ERROR_ILLEGAL_ADDRESS
                raise _Failure(self.sticky_failure) from None
            work.is_done, work.after = True, []

    # Devices.

    @_api
    def cuInit(self, Flags):
        assert Flags == 0

    @_api
    def cuDriverGetVersion(self):
        return self.version

    @_api
    def cuDeviceGetCount(self):
        return 1

    @_api
    def cuDeviceGet(self, ordinal):
        return real.CUdevice(ordinal)

    @_api
    def cuDeviceGetAttribute(self, attrib, dev):
        prefix = "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_"
        return self.capability[("MAJOR", "MINOR").index(attrib.name.removeprefix(prefix))]

    @_api
    def cuDevicePrimaryCtxRetain(self, dev):
        return self._create(real.CUcontext, None)

    @_api
    def cuCtxPushCurrent(self, ctx):
        self.find(real.CUcontext, ctx)
        self._contexts[threading.get_ident()] += 1

    @_api
    def cuCtxPopCurrent(self):
        self._contexts[threading.get_ident()] -= 1

    # Memory.

    @_api
    def cuMemAlloc(self, bytesize):
        assert bytesize > 0
        if (address := self.machine.allocate(bytesize)) is None:
            raise _Failure(Status.CUDA_ERROR_OUT_OF_MEMORY)
        return real.CUdeviceptr(address)

    @_api
    def cuMemFree(self, dptr):
        self.machine.free(int(dptr))

    @_api
    def cuPointerGetAttribute(self, attribute, ptr):
        assert attribute is real.CUpointer_attribute.CU_POINTER_ATTRIBUTE_BUFFER_ID
        for start, byte_size in self.machine.allocations.items():
            if start <= ptr < start + byte_size:
                return start + self.generation
        raise _Failure(Status.CUDA_ERROR_INVALID_VALUE)

    def _store(self, address, content):
        self.machine.bytes_at(address, len(content))[:] = content

    @_api
    def cuMemcpyHtoDAsync(self, dstDevice, srcHost, ByteCount, hStream):
        content = np.frombuffer(ctypes.string_at(srcHost, ByteCount), np.uint8)
        self.queue(hStream, partial(self._store, dstDevice, content))

    @_api
    def cuMemcpyDtoHAsync(self, dstHost, srcDevice, ByteCount, hStream):
        source = partial(self.machine.bytes_at, srcDevice, ByteCount)
        self.queue(hStream, lambda: ctypes.memmove(dstHost, source().ctypes.data, ByteCount))

    @_api
    def cuMemcpyDtoDAsync(self, dstDevice, srcDevice, ByteCount, hStream):
        self.queue(hStream, lambda: self._store(dstDevice, self.machine.bytes_at(srcDevice, ByteCount)))

    @_api
    def cuMemsetD8Async(self, dstDevice, uc, N, hStream):
        self.queue(hStream, partial(self._store, dstDevice, np.full(N, uc, np.uint8)))

    @_api
    def cuMemsetD32Async(self, dstDevice, ui, N, hStream):
        self.queue(hStream, partial(self._store, dstDevice, np.full(N, ui, np.uint32).view(np.uint8)))

    # Streams and events.

    @_api
    def cuStreamCreate(self, Flags):
        return self._create(real.CUstream, _Stream())

    @_api
    def cuStreamDestroy(self, hStream):
        self._destroy(real.CUstream, hStream)

    @_api
    def cuStreamSynchronize(self, hStream):
        self._finish(self.find(real.CUstream, hStream).tail)

    @_api
    def cuEventCreate(self, Flags):
        return self._create(real.CUevent, {"flags": Flags})

    @_api
    def cuEventDestroy(self, hEvent):
        self._destroy(real.CUevent, hEvent)

    @_api
    def cuEventRecord(self, hEvent, hStream):
        event = self.find(real.CUevent, hEvent)
        self.queue(hStream, lambda: event.update(time=self.calls["kernels run"]))
        (event["work"],) = self.find(real.CUstream, hStream).tail

    @_api
    def cuStreamWaitEvent(self, hStream, hEvent, Flags):
        stream, work = self.find(real.CUstream, hStream), self.find(real.CUevent, hEvent)["work"]
        if work.capture is not None and stream.capture is None:  # The stream joins the capture.
            stream.before_capture, stream.tail, stream.capture = stream.tail, [], work.capture
        assert work.capture is stream.capture, "a dependency would cross the edge of a capture"
        stream.tail = [*stream.tail, work]

    @_api
    def cuEventSynchronize(self, hEvent):
        self._finish([self.find(real.CUevent, hEvent)["work"]])

    @_api
    def cuEventElapsedTime(self, hStart, hEnd):
        """Every kernel takes a millisecond."""
        start, end = (self.find(real.CUevent, handle) for handle in (hStart, hEnd))
        assert not (start["flags"] | end["flags"]) & real.CUevent_flags.CU_EVENT_DISABLE_TIMING.value
        assert start["work"].is_done and end["work"].is_done
        return float(end["time"] - start["time"])

    # Kernels and graphs.

    @_api
    def cuModuleLoadData(self, image):
        assert image.endswith(b"\0")
        return self._create(real.CUmodule, self.machine.load(image[:-1].decode()))

    @_api
    def cuModuleUnload(self, hmod):
        self._destroy(real.CUmodule, hmod)

    @_api
    def cuModuleGetFunction(self, hmod, name):
        return self._create(real.CUfunction, (hmod, name.decode()))

    @_api
    def cuLaunchKernel(
        self, f, gridDimX, gridDimY, gridDimZ, blockDimX, blockDimY, blockDimZ,
        sharedMemBytes, hStream, kernelParams, extra,
    ):  # fmt: skip
        module, name = self.find(real.CUfunction, f)
        kernel = self.find(real.CUmodule, module)[name]
        assert (gridDimY, gridDimZ, blockDimY, blockDimZ, sharedMemBytes, extra) == (1, 1, 1, 1, 0, 0)
        assert 0 < gridDimX < 2**31 and 0 < blockDimX <= kernel.entry.most_threads
        pointers = (ctypes.POINTER(ctypes.c_uint64) * kernel.entry.parameter_count).from_address(kernelParams)
        parameters = np.array([pointer[0] for pointer in pointers], np.uint64)

        def run():
            self.calls["kernels run"] += 1
            self.machine.run(kernel, gridDimX, blockDimX, parameters)

        self.queue(hStream, run)

    @_api
    def cuStreamBeginCapture(self, hStream, mode):
        stream = self.find(real.CUstream, hStream)
        assert stream.capture is None
        stream.before_capture, stream.tail, stream.capture = stream.tail, [], []

    @_api
    def cuStreamEndCapture(self, hStream):
        origin = self.find(real.CUstream, hStream)
        capture, order = origin.capture, post_order(origin.tail[::-1], lambda work: work.after[::-1])
        is_invalidated = origin.is_invalidated
        for stream in self._capturing(capture):
            stream.tail, stream.capture, stream.is_invalidated = stream.before_capture, None, False
        if is_invalidated:
            raise _Failure(Status.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)
        if len(order) < len(capture):
            raise _Failure(Status.CUDA_ERROR_STREAM_CAPTURE_UNJOINED)
        return self._create(real.CUgraph, [work.action for work in order])

    @_api
    def cuGraphInstantiate(self, hGraph, flags):
        return self._create(real.CUgraphExec, self.find(real.CUgraph, hGraph))

    @_api
    def cuGraphDestroy(self, hGraph):
        self._destroy(real.CUgraph, hGraph)

    @_api
    def cuGraphExecDestroy(self, hGraphExec):
        self._destroy(real.CUgraphExec, hGraphExec)

    @_api
    def cuGraphLaunch(self, hGraphExec, hStream):
        actions = self.find(real.CUgraphExec, hGraphExec)
        self.queue(hStream, lambda: [action() for action in actions])


class FakeCublas:
    """Its functions are C function pointers with the prototypes of cublas_api.h."""

    def __init__(self, driver):
        self._driver, self._streams, self._workspaces = driver, {}, {}
        pointer, int32, int64 = ctypes.c_void_p, ctypes.c_int, ctypes.c_longlong
        matrix = (pointer, int32, int64)
        gemm = (
            pointer,
            int32,
            int32,
            int32,
            int32,
            int32,
            pointer,
            *matrix,
            *matrix,
            pointer,
            *matrix,
            int32,
        )
        self._name = ctypes.create_string_buffer(b"CUBLAS_STATUS_INVALID_VALUE")
        self._callbacks = {
            "cublasCreate_v2": ctypes.CFUNCTYPE(int32, ctypes.POINTER(pointer))(self._create),
            "cublasDestroy_v2": ctypes.CFUNCTYPE(int32, pointer)(self._destroy),
            "cublasSetStream_v2": ctypes.CFUNCTYPE(int32, pointer, pointer)(self._set_stream),
            "cublasSetWorkspace_v2": ctypes.CFUNCTYPE(int32, pointer, pointer, ctypes.c_size_t)(
                self._set_workspace
            ),
            "cublasSgemmStridedBatched": ctypes.CFUNCTYPE(int32, *gemm)(partial(self._gemm, ctypes.c_float)),
            "cublasDgemmStridedBatched": ctypes.CFUNCTYPE(int32, *gemm)(partial(self._gemm, ctypes.c_double)),
            "cublasGetStatusName": ctypes.CFUNCTYPE(pointer, int32)(lambda _: ctypes.addressof(self._name)),
        }
        for name, callback in self._callbacks.items():  # As from a library: with no prototype yet.
            setattr(self, name, ctypes.CFUNCTYPE(int32)(ctypes.cast(callback, pointer).value))
        self.streams_used, self.destroyed = set(), 0

    def _create(self, handle):
        self._driver.require_context()
        handle[0] = 1 << 40 | len(self._streams)
        self._streams[handle[0]] = None
        return 0

    def _destroy(self, handle):
        self._driver.require_context()
        self.destroyed += 1
        return 0

    def _set_stream(self, handle, stream):
        self._streams[handle] = stream
        self._workspaces.pop(handle, None)
        return 0

    def _set_workspace(self, handle, address, byte_size):
        self._workspaces[handle] = address
        return 0 if address % 256 == 0 and self._driver.machine.allocations[address] >= byte_size else 7

    def _gemm(self, scalar, handle, trans_a, trans_b, m, n, k, alpha, *rest):
        a, b, beta, c, count = rest[:3], rest[3:6], rest[6], rest[7:10], rest[10]
        shapes = ((k, m) if trans_a else (m, k)), ((n, k) if trans_b else (k, n)), (m, n)
        is_valid = all(ld >= rows for (_, ld, _), (rows, _) in zip((a, b, c), shapes, strict=True))
        if not is_valid or handle not in self._workspaces or self._driver.failures.pop("cublas", None):
            return 7
        alpha, beta = (scalar.from_address(address).value for address in (alpha, beta))

        def view(matrices, dims):
            (address, ld, stride), size = matrices, ctypes.sizeof(scalar)
            span = (count - 1) * stride + (dims[1] - 1) * ld + dims[0]
            memory = self._driver.machine.bytes_at(address, span * size)
            return np.ndarray((count, *dims), scalar, memory, strides=(stride * size, size, ld * size))

        def run():
            x, y, z = map(view, (a, b, c), shapes)
            with np.errstate(all="ignore"):
                product = alpha * ((x.mT if trans_a else x) @ (y.mT if trans_b else y))
                z[...] = product + beta * z if beta else product

        with self._driver.lock:
            self._driver.calls["cublas"] += 1
            self.streams_used.add(self._streams[handle])
            self._driver.queue(self._streams[handle], run)
        return 0
