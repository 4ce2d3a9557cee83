"""A client, with its devices and their memories. All share the process's memory and threads."""

import os
import re

import jax

from fusel.errors import ArgumentError
from fusel.jax import private
from fusel.jax.platform import PLATFORM
from fusel.jax.plugin.handles import CLIENT, DEVICE, MEMORY, Handle
from fusel.jax.plugin.library import plugin_library
from fusel.jax.plugin.protocol import MEMORY_KINDS
from fusel.release import VERSION

_IDS_PER_PROCESS = 2048  # As the stock backend numbers its devices.


def process_of(device_id: int) -> int:
    return device_id // _IDS_PER_PROCESS


class Client(Handle):
    def __init__(self, name: str) -> None:
        super().__init__(CLIENT)
        self.process, counts = private.share_between_processes(f"{PLATFORM}/{name}/devices", _device_count())
        ids = [process * _IDS_PER_PROCESS + n for process, count in enumerate(counts) for n in range(count)]
        self.devices = {number: Handle(DEVICE) for number in ids}
        self.local_ids = [number for number in ids if process_of(number) == self.process]
        self.memories = {(number, kind): Handle(MEMORY) for number in self.local_ids for kind in MEMORY_KINDS}
        for number in ids:
            self._describe_device(name, number)
        for position, ((number, kind), memory) in enumerate(self.memories.items()):
            label = f"{'cpu_device' if kind == 'device' else kind}_{position}".upper().encode()
            memory.fill(
                device=self.devices[number].address,
                Memory_Id=position,
                Memory_Kind=kind.encode(),
                Memory_Kind_Id=MEMORY_KINDS.index(kind),
                Memory_DebugString=label,
                Memory_ToString=label,
                Memory_AddressableByDevices=[self.devices[number].address],
            )
        self.fill(
            owner=id(self),
            Client_PlatformName=name.encode(),
            Client_PlatformVersion=f"{PLATFORM} {VERSION}".encode(),
            Client_ProcessIndex=self.process,
            Client_Devices=[device.address for device in self.devices.values()],
            Client_AddressableDevices=[self.devices[number].address for number in self.local_ids],
            Client_AddressableMemories=[memory.address for memory in self.memories.values()],
        )

    def _describe_device(self, name: str, number: int) -> None:
        device, is_local = self.devices[number], process_of(number) == self.process
        memories = [self.memories[number, kind].address for kind in MEMORY_KINDS if is_local]
        device.fill(
            Device_GetDescription=device.address,
            Device_GetAttributes=([], 0, plugin_library().no_deleter),
            Device_IsAddressable=is_local,
            Device_LocalHardwareId=number % _IDS_PER_PROCESS,
            Device_AddressableMemories=memories,
            Device_DefaultMemory=memories[0] if is_local else 0,
            DeviceDescription_Id=number,
            DeviceDescription_ProcessIndex=process_of(number),
            DeviceDescription_Attributes=(0, 0),
            DeviceDescription_Kind=name.encode(),
            DeviceDescription_DebugString=f"{name}:{number}".encode(),
            DeviceDescription_ToString=f"{name.title()}Device(id={number})".encode(),
        )

    def find_device(self, number: int) -> int:
        if number not in self.devices:
            raise ArgumentError(f"there is no device {number}")
        return self.devices[number].address


def _device_count() -> int:
    flagged = re.findall(r"--xla_force_host_platform_device_count=(\d+)", os.environ.get("XLA_FLAGS", ""))
    configured = jax.config.values["jax_num_cpu_devices"]
    count = int(configured if configured >= 0 else flagged[-1] if flagged else 1)
    if not 1 <= count <= _IDS_PER_PROCESS:
        raise ArgumentError(f"a process has from 1 to {_IDS_PER_PROCESS} devices, not {count}")
    return count
