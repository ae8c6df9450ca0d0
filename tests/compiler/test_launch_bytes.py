"""What the driver is handed for a launch."""

import ctypes
import struct

import pytest
from cuda.bindings import driver as cuda

from tunekit.kernels.launch import Pointer, Scalar, Step, Struct
from tunekit.runtime.launch.arguments import ArgumentBytes
from tunekit.runtime.launch.raw_calls import launch_config


def read_parameters(parameter_list, *formats):
    addresses = struct.unpack(f"{len(formats)}Q", parameter_list)
    assert all(address % 64 == 0 for address in addresses)
    pairs = zip(addresses, formats, strict=True)
    return [struct.unpack(form, ctypes.string_at(address, struct.calcsize(form))) for address, form in pairs]


def test_each_binding_has_its_own_addresses_and_null_for_an_absent_tensor():
    params = Struct([Pointer("q", 16), Pointer(None), Pointer("mask", 8), Pointer("sinks")], "qif", (2**40, -3, 0.5))
    first_step = Step("attention", (1, 1, 1), 128, 0, [Scalar("i", 7), params])
    second_step = first_step._replace(kernel="merge", arguments=[Pointer("out", 32)])
    arguments = ArgumentBytes([first_step, second_step], ("out", "q", "mask", "sinks"))

    bindings = {start: arguments.bind((start, 2 * start, 0), device=0) for start in (4096, 2**33)}
    for start, (_memory, (attention, merge)) in bindings.items():
        assert read_parameters(attention, "i", params.format) == [(7,), (2 * start + 16, 0, 0, 0, 2**40, -3, 0.5)]
        assert read_parameters(merge, "Q") == [(start + 32,)]


@pytest.mark.parametrize("early", [False, True])
def test_a_packed_launch_config_is_the_drivers_struct(early):
    packed = launch_config(Step("attention", (7, 5, 3), 384, 200_000, (), early), stream=2**40)
    memory = ctypes.create_string_buffer(packed)
    config = cuda.CUlaunchConfig(ctypes.addressof(memory))
    assert (config.gridDimX, config.gridDimY, config.gridDimZ) == (7, 5, 3)
    assert (config.blockDimX, config.blockDimY, config.blockDimZ) == (384, 1, 1)
    assert (config.sharedMemBytes, int(config.hStream), config.numAttrs) == (200_000, 2**40, early)
    if early:  # the bindings list only those attributes that were set through them
        attribute = cuda.CUlaunchAttribute(ctypes.c_void_p.from_buffer(memory, 40).value)
        assert attribute.value.programmaticStreamSerializationAllowed == 1
