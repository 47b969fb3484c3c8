"""Adds two vectors on the first visible GPU through the CUDA driver API, and checks the sums.

Prints one line: `passed`, `simulated`, `wrong N`, or `error CODE CALL NAME`. One such process
starts for each GPU while pods wait, so this module imports as little as possible.
"""

import ctypes
from array import array
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p

BLOCKS, THREADS = 16, 256

# The driver compiles this for the card at hand, so it runs on any GPU from Maxwell on.
PTX = b"""
.version 6.0
.target sm_50
.address_size 64

.visible .entry vector_add(.param .u64 a, .param .u64 b, .param .u64 sum, .param .u32 length)
{
    .reg .pred %past_end;
    .reg .u32 %block, %width, %thread, %i, %n;
    .reg .u64 %offset, %pa, %pb, %psum;
    .reg .f32 %x, %y;

    mov.u32 %block, %ctaid.x;
    mov.u32 %width, %ntid.x;
    mov.u32 %thread, %tid.x;
    mad.lo.u32 %i, %block, %width, %thread;
    ld.param.u32 %n, [length];
    setp.ge.u32 %past_end, %i, %n;
    @%past_end ret;

    mul.wide.u32 %offset, %i, 4;
    ld.param.u64 %pa, [a];
    ld.param.u64 %pb, [b];
    ld.param.u64 %psum, [sum];
    add.u64 %pa, %pa, %offset;
    add.u64 %pb, %pb, %offset;
    add.u64 %psum, %psum, %offset;
    ld.f32 %x, [%pa];
    ld.f32 %y, [%pb];
    add.f32 %x, %x, %y;
    st.f32 [%psum], %x;
    ret;
}
"""


class CudaError(Exception):
    """A CUDA call failed. The text is the error code, the function and the error's name."""


def count_wrong_sums(cuda: ctypes.CDLL) -> int:
    """Runs the vector addition on the GPU, and returns the number of wrong sums."""

    def call(function: str, *arguments: object) -> None:
        if code := getattr(cuda, function)(*arguments):
            name = c_char_p()
            cuda.cuGetErrorName(code, byref(name))
            raise CudaError(f"{code} {function} {(name.value or b'').decode()}")

    def upload(values: "array[float]") -> c_uint64:
        pointer = c_uint64()
        call("cuMemAlloc_v2", byref(pointer), size)
        call("cuMemcpyHtoD_v2", pointer, buffer.from_buffer(values), size)
        return pointer

    length = BLOCKS * THREADS
    buffer = ctypes.c_float * length
    size = c_size_t(ctypes.sizeof(buffer))
    device, context, module, kernel = c_int(), c_void_p(), c_void_p(), c_void_p()
    call("cuInit", 0)
    call("cuDeviceGet", byref(device), 0)
    call("cuCtxCreate_v2", byref(context), 0, device)
    call("cuModuleLoadData", byref(module), PTX)
    call("cuModuleGetFunction", byref(kernel), module, b"vector_add")

    # Whole numbers this small add exactly. No sum is 0, which is what the result starts as.
    a, b = array("f", range(1, length + 1)), array("f", range(0, 3 * length, 3))
    sums = array("f", bytes(size.value))
    result = upload(sums)
    arguments = (upload(a), upload(b), result, c_uint(length))
    pointers = (c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
    call("cuLaunchKernel", kernel, BLOCKS, 1, 1, THREADS, 1, 1, 0, None, pointers, None)
    call("cuCtxSynchronize")
    call("cuMemcpyDtoH_v2", buffer.from_buffer(sums), result, size)
    call("cuCtxDestroy_v2", context)
    return sum(x + y != total for x, y, total in zip(a, b, sums, strict=True))


def main() -> None:
    cuda = ctypes.CDLL("libcuda.so.1")
    try:
        wrong = count_wrong_sums(cuda)
    except CudaError as error:
        print("error", error)
        return
    if wrong:
        print("wrong", wrong)
    else:
        print("simulated" if hasattr(cuda, "gpuyardSimulated") else "passed")


if __name__ == "__main__":
    main()
