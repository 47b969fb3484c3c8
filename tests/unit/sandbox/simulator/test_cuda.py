from ctypes import (
    addressof,
    byref,
    c_char_p,
    c_float,
    c_int,
    c_size_t,
    c_uint32,
    c_uint64,
    c_void_p,
)
from pathlib import Path

import pytest

from gpuyard.sandbox.simulator import driver, fake_library
from gpuyard.sandbox.simulator.machine import Machine

pytestmark = pytest.mark.integration

PTX = b".version 6.0\n.target sm_50\n.visible .entry vector_add(.param .u64 a) { ret; }"


def start(rig):
    cuda, device, context = rig.load("libcuda.so.1"), c_int(), c_void_p()
    status = (
        cuda.cuInit(0)
        or cuda.cuDeviceGet(byref(device), 0)
        or cuda.cuCtxCreate_v2(byref(context), 0, device)
    )
    return cuda, context, status


def add(rig, a, b, threads=4):
    cuda, context, status = start(rig)
    module, kernel, size = c_void_p(), c_void_p(), c_size_t(4 * len(a))
    vectors, sums = [c_uint64() for _ in range(3)], (c_float * len(a))()
    values = [*vectors, c_uint32(len(a))]
    parameters = (c_void_p * 4)(*map(addressof, values))
    statuses = [
        status,
        cuda.cuModuleLoadData(byref(module), PTX),
        cuda.cuModuleGetFunction(byref(kernel), module, b"vector_add"),
        *(cuda.cuMemAlloc_v2(byref(vector), size) for vector in vectors),
        cuda.cuMemcpyHtoD_v2(vectors[0], (c_float * len(a))(*a), size),
        cuda.cuMemcpyHtoD_v2(vectors[1], (c_float * len(b))(*b), size),
        cuda.cuLaunchKernel(kernel, 1, 1, 1, threads, 1, 1, 0, None, parameters, None),
        cuda.cuCtxSynchronize(),
        cuda.cuMemcpyDtoH_v2(sums, vectors[2], size),
        cuda.cuCtxDestroy_v2(context),
    ]
    assert not any(statuses)
    return list(sums)


def test_vectors_are_added_as_far_as_the_threads_reach(build):
    rig = build("t4:1")
    assert add(rig, [1, 2, 3], [0.5, 20, 30]) == [1.5, 22, 33]
    assert add(rig, [1, 2, 3], [0.5, 20, 30], threads=2) == [1.5, 22, 0]


def test_only_the_visible_card_is_used(build, monkeypatch):
    rig = build("t4:2")
    rig.machine.miscompute(0)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", rig.machine.uuids[1])
    assert add(rig, [1], [2]) == [3]
    assert [rig.machine.contexts_created(gpu) for gpu in (0, 1)] == [0, 1]


@pytest.mark.parametrize("value", [0, 1, 1e30])
def test_a_card_that_miscomputes_reports_no_error(build, value):
    rig = build("t4:1")
    right = add(rig, [value], [value])
    rig.machine.miscompute(0)
    assert add(rig, [value], [value]) != right


@pytest.mark.parametrize(
    ("driver", "spoil", "name"),
    [
        ({}, lambda machine: machine.set_fabric(ready=False), b"CUDA_ERROR_SYSTEM_NOT_READY"),
        ({}, lambda machine: machine.fault(0, "lost"), b"CUDA_ERROR_NO_DEVICE"),
        ({}, lambda machine: machine.partition(0, []), b"CUDA_ERROR_NO_DEVICE"),
        ({}, lambda machine: machine.fail_call("cuCtxCreate", 2), b"CUDA_ERROR_OUT_OF_MEMORY"),
        ({"module_version": "570.86.15"}, lambda _: None, b"CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"),
    ],
)
def test_each_obstacle_has_its_own_error(build, driver, spoil, name):
    rig, said = build("a30:1", **driver), c_char_p()
    spoil(rig.machine)
    cuda, _, status = start(rig)
    assert cuda.cuGetErrorName(status, byref(said)) == 0
    assert said.value == name


def test_an_exclusive_card_refuses_a_second_process(build):
    rig = build("t4:1")
    rig.machine.set_compute_mode(0, "exclusive")
    assert add(rig, [1], [2]) == [3]
    rig.machine.set_processes(0, [4242])
    assert start(rig)[2] == 46
    assert rig.machine.contexts_created(0) == 1


def test_a_pointer_passed_as_a_plain_int_is_cut_short_as_in_c(build):
    cuda, pointer = start(build("t4:1"))[0], c_uint64()
    assert cuda.cuMemAlloc_v2(byref(pointer), 4) == 0
    assert cuda.cuMemcpyHtoD_v2(pointer, b"1234", 4) == 0
    assert cuda.cuMemcpyHtoD_v2(pointer.value, b"1234", 4) == 1


@pytest.mark.parametrize("ptx", [b"no PTX", PTX.replace(b"sm_50", b"sm_70")])
def test_ptx_that_the_card_cannot_run_is_refused(build, ptx):
    cuda = start(build("gtx-1080-ti:1"))[0]
    assert cuda.cuModuleLoadData(byref(c_void_p()), ptx) == 218


def test_a_node_needs_the_uvm_module_and_its_device(tmp_path, modprobe, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    machine = Machine.create(tmp_path, ["t4"], seed="node")
    cuda = fake_library.find(str(driver.library_directory(tmp_path, "/") / "libcuda.so.1"), "")
    assert cuda.cuInit(0) == 999
    modprobe(tmp_path, "nvidia-uvm")
    assert cuda.cuInit(0) == 0
    machine.boot()
    modprobe(tmp_path, "nvidia-uvm")
    assert cuda.cuInit(0) == (0 if Path("/dev/nvidia-uvm").exists() else 999)
