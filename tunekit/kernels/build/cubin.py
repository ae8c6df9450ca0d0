"""Reads a cubin's sections and parameter lists. A launcher passes only what a kernel expects."""

import struct

from tunekit.kernels.build.binary import Binary, BuildError
from tunekit.kernels.launch import Launch, size_of

_SIZED_VALUE = 4  # the attribute format whose two length bytes are followed by that much data
_PARAMETER, _WIDE_PARAMETER = 0x17, 0x45  # EIATTR_KPARAM_INFO and EIATTR_KPARAM_INFO_V2


def check_layout(binary: Binary, launch: Launch) -> None:
    """Raise `BuildError` unless each step passes exactly the parameters that its kernel takes."""
    for step in launch.steps:
        if step.kernel not in binary.cubins:
            raise BuildError(f"the binary has no kernel named {step.kernel}")
        taken = parameter_sizes(binary.cubins[step.kernel], step.kernel)
        passed = [size_of(argument) for argument in step.arguments]
        if taken != passed:
            raise BuildError(
                f"kernel {step.kernel} from {binary.compiler} takes parameters of {taken} bytes, "
                f"but the launcher passes {passed}"
            )


def parameter_sizes(cubin: bytes, kernel: str) -> list[int]:
    """The size in bytes of each of the kernel's parameters, in order."""
    info, at, sizes = sections_of(cubin).get(f".nv.info.{kernel}"), 0, {}
    if info is None:
        raise BuildError(f"the cubin has no section .nv.info.{kernel}")
    while at < len(info):
        form, attribute, length = struct.unpack_from("<BBH", info, at)
        at += 4
        if form == _SIZED_VALUE:
            if attribute in (_PARAMETER, _WIDE_PARAMETER):
                _, ordinal, _, bits = struct.unpack_from("<IHHI", info, at)
                sizes[ordinal] = bits >> 18 if attribute == _PARAMETER else bits & 0xFFFF
            at += length
    return [sizes[ordinal] for ordinal in sorted(sizes)]


def sections_of(elf: bytes) -> dict[str, bytes]:
    if not elf.startswith(b"\x7fELF\x02"):
        raise BuildError("the cubin is not a 64-bit ELF file")
    (table,) = struct.unpack_from("<Q", elf, 0x28)
    entry_size, count, names_index = struct.unpack_from("<HHH", elf, 0x3A)
    headers = [struct.unpack_from("<I20xQQ", elf, table + index * entry_size) for index in range(count)]
    sections = {}
    for name_offset, offset, size in headers:
        start = headers[names_index][1] + name_offset
        sections[elf[start : elf.index(0, start)].decode()] = elf[offset : offset + size]
    return sections
