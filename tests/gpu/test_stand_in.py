"""The stand-in for the CUDA driver: it must run NVRTC's code as gcc's runs, and punish misuse."""

import ctypes as c
import functools
import os
import shutil
import subprocess
import uuid
from pathlib import Path

import numpy as np
import pytest

from support.harness import BUILDS, ROOT, require

LIBRARY = BUILDS[0].folder / "libcuda_stand_in.so"
U64 = c.c_uint64


@functools.cache
def cubin(source, major=13, capability=80):
    folder = os.environ.get(f"HETRUN_TEST_NVRTC_{major}")
    require(folder, f"NVRTC {major}")
    for builtins in Path(folder).glob("libnvrtc-builtins.so*"):
        c.CDLL(builtins)
    nvrtc = c.CDLL(f"{folder}/libnvrtc.so.{major}")
    program, size = c.c_void_p(), c.c_size_t()
    nvrtc.nvrtcCreateProgram(c.byref(program), source.encode(), b"kernel", 0, None, None)
    options = f"-arch=sm_{capability} --fmad=false -lineinfo -default-device".encode().split()
    failed = nvrtc.nvrtcCompileProgram(program, 4, (c.c_char_p * 4)(*options))
    what = "ProgramLog" if failed else "CUBIN"
    nvrtc[f"nvrtcGet{what}Size"](program, c.byref(size))
    buffer = c.create_string_buffer(size.value)
    nvrtc[f"nvrtcGet{what}"](program, buffer)
    assert not failed, buffer.value.decode()
    return buffer.raw


class DriverError(Exception):
    pass


class Driver:
    def __init__(self, path):
        self.library = c.CDLL(path)

    def __call__(self, name, *arguments):
        if code := self.library[f"cu{name}"](*arguments):
            text = c.c_char_p()
            self.library.cuGetErrorName(code, c.byref(text))
            raise DriverError(text.value.decode())

    def get(self, name, *arguments):
        out = U64()
        self(name, c.byref(out), *arguments)
        return out

    def enter(self, ordinal=0):
        self("Init", 0)
        self("CtxSetCurrent", self.get("DevicePrimaryCtxRetain", ordinal))
        return self

    def text(self, name, *arguments):
        out = c.create_string_buffer(64)
        self(name, out, *arguments)
        return out.raw

    def load(self, image):
        return self.get("ModuleGetFunction", self.get("ModuleLoadData", image), b"k")

    def launch(self, function, values, grid=1, block=1, stream=None):
        params = (c.c_void_p * len(values))(*map(c.addressof, values))
        self("LaunchKernel", function, grid, 1, 1, block, 1, 1, 0, stream, params, None)

    def run(self, image, *arrays, **sizes):
        """Copies the arrays in, runs `k` on them, and copies them back."""
        pointers = [self.get("MemAlloc_v2", U64(array.nbytes)) for array in arrays]
        for pointer, array in zip(pointers, arrays, strict=True):
            self("MemcpyHtoD_v2", pointer, array.ctypes, U64(array.nbytes))
        self.launch(self.load(image), pointers, **sizes)
        for pointer, array in zip(pointers, arrays, strict=True):
            self("MemcpyDtoH_v2", array.ctypes, pointer, U64(array.nbytes))

    def pinned(self, size):
        address = self.get("MemHostAlloc", U64(size), 0).value
        return np.ctypeslib.as_array((c.c_uint8 * size).from_address(address))


@pytest.fixture
def driver(tmp_path, monkeypatch):
    """Each call loads a copy of the library, which has its own state as a new process would."""
    require(LIBRARY.exists(), LIBRARY.name)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def start(**settings):
        for name, value in settings.items():
            monkeypatch.setenv(name if "CUDA" in name else f"STAND_IN_{name}", str(value))
        return Driver(shutil.copy(LIBRARY, tmp_path / f"{uuid.uuid4()}.so"))

    return start


def expressions():
    """(on the device, under gcc, tolerance in ulp) for a, b, c of each type."""
    table = {"u64": [], "double": [], "float": []}
    same = "a+b*c a-b a^~b a&b|c (T)a/((T)b&~1|2) (T)a%((T)b&~1|2) (T)a/7 (T)a%10 (T)a>>(b&7) "
    same += "a<<(b&63) (T)a<(T)b (T)a>(T)b?(T)a:(T)b (T)a>=(T)b&&(T)c<=5 (T)a>>3&31 "
    same += "(i64)(T)a*(T)b bits((float)(T)a) bits((double)(T)a)"
    for kind in ["signed char", "unsigned short", "int", "unsigned", "i64", "u64"]:
        texts = [text.replace("T", kind) for text in same.split()]
        table["u64"] += [(f"({kind})({text})",) * 2 + (0,) for text in texts[:14]]
        table["u64"] += [(text, text, 0) for text in texts[14:]]
    pairs = {
        "__umul64hi(a,b)": "(unsigned __int128)a*b>>64",
        "__mul64hi(a,b)": "(__int128)(i64)a*(i64)b>>64",
        "__mulhi(a,b)": "(i64)(int)a*(int)b>>32",
        "__popcll(a)+__clzll(b|1)": "__builtin_popcountll(a)+__builtin_clzll(b|1)",
        "__ffs(a)": "__builtin_ffs(a)",
        "__byte_perm(a,b,0x0123)": "__builtin_bswap32(a)",
        "__funnelshift_l(a,b,c)": "(b<<32|(unsigned)a)<<(c&31)>>32",
        "llabs(a|1)": "llabs(a|1)",
        "pick(a,b,c)": "pick(a,b,c)",
    }
    table["u64"] += [(*pair, 0) for pair in pairs.items()]
    modes = {"rn": "TONEAREST", "rz": "TOWARDZERO", "rd": "DOWNWARD", "ru": "UPWARD"}
    for kind, f, letter in [("double", "", "d"), ("float", "f", "f")]:
        exact = "a*b+c a/b -a a<b a!=b !(a>=b) fmaF(a,b,c) fmodF(a,b) copysignF(a,b) (float)a "
        exact += "sqrtF(a) floorF(a) ceilF(a) rintF(a) roundF(a) truncF(a) fabsF(a) fminF(a,b) "
        exact += "fmaxF(a,b) fabsF(a)<1e9?(int)a:0 a>0&&a<1e18?(u64)a:0"
        table[kind] += [(text, text, 0) for text in exact.replace("F", f).split()]
        near = "sin cos tan exp log exp2 log2 log1p expm1 erf erfc tgamma cbrt asin atan tanh"
        near = [f"{name}{f}(a)" for name in near.split()]
        near += [f"{name}{f}(a,b)" for name in ["pow", "atan2", "hypot"]]
        table[kind] += [(text, text, 12) for text in near]
        for mode, name in modes.items():
            pairs = {
                f"__{letter}add_{mode}(a,b)": "a+b",
                f"__{letter}mul_{mode}(a,b)": "a*b",
                f"__{letter}div_{mode}(a,b)": "a/b",
                f"__{letter}sqrt_{mode}(a)": f"sqrt{f}(a)",
                f"__fma{f}_{mode}(a,b,c)": f"fma{f}(a,b,c)",
                f"__double2float_{mode}(a)": "(float)a",
                f"__ll2{kind}_{mode}(bits(a))": f"({kind})(i64)bits(a)",
            }
            table[kind] += [(gpu, f"ROUND(FE_{name},{cpu})", 0) for gpu, cpu in pairs.items()]
    return table


COMMON = """
typedef long long i64; typedef unsigned long long u64;
u64 bits(double x) { u64 y; memcpy(&y, &x, 8); return y; }
const short TABLE[5] = {3, -1, 4, -1, 5};
struct Pair { u64 sum; char small[5]; };
__attribute__((noinline)) Pair walk(u64 *own, int count, Pair pair) {
    for (int i = 0; i < count; i++) pair.sum += own[i] * TABLE[i % 5] + pair.small[i % 5]++;
    return pair;
}
u64 pick(u64 a, u64 b, u64 c) {
    u64 own[8];
    for (int i = 0; i < 8; i++) own[(i + a) & 7] = b + i * c;
    Pair pair = walk(own, c & 7, {a, {1, 2, 3, 4, 5}});
    switch (b % 9) {
        case 0: return a / 3; case 1: a ^= c; case 2: return a * c; case 3: return own[a & 7];
        case 4: while (a > 9) a /= 5; return a; case 5: return pair.small[1]; case 6: return ~c;
    }
    return walk(own, a & 7, pair).sum;
}
"""
HOST = """
#include <fenv.h>
#include <math.h>
#include <string.h>
#define ROUND(mode, x) ({ fesetround(mode); volatile auto y = x; fesetround(FE_TONEAREST); y; })
"""
COUNT = 512


def samples(kind):
    """Special values against each other, then ordinary ones, then any bits."""
    rng = np.random.default_rng(1)
    dtype = np.dtype("uint64" if kind == "u64" else {"double": "f8", "float": "f4"}[kind])
    values = np.frombuffer(rng.bytes(3 * COUNT * dtype.itemsize), dtype).reshape(3, -1).copy()
    if kind == "u64":
        special = [0, 1, 127, 128, 2**31, 2**32 - 1, 2**63, 2**64 - 1]
    else:
        limits = np.finfo(dtype)
        special = [0, 1, -1, 2.5, np.inf, np.nan, limits.max, limits.smallest_subnormal]
        values[np.isnan(values)] = 3
        values[:, :320] = rng.normal(size=(3, 320)) * 10 ** rng.uniform(-2, 2, (3, 320))
    special = np.array(special, dtype)
    values[0, :64], values[1, :64] = np.repeat(special, 8), np.tile(special, 8)
    return values


@pytest.mark.parametrize("kind", ["u64", "double", "float"])
@pytest.mark.parametrize(("major", "capability"), [(12, 70), (13, 90)])
def test_expressions_agree_with_gcc(driver, tmp_path, kind, major, capability):
    table, inputs = expressions()[kind], samples(kind)

    def body(side):
        lines = [f"out[{n * COUNT}+i] = {row[side]};" for n, row in enumerate(table)]
        read = f"volatile {kind} a = in[i], b = in[{COUNT}+i], c = in[{2 * COUNT}+i];"
        return "\n".join(["{", read, *lines, "}}"])

    head = f"void k({kind} *in, {kind} *out) {{"
    host = f'{HOST}{COMMON}extern "C" {head} for (int i = 0; i < {COUNT}; i++) {body(1)}'
    gcc = "gcc -xc++ - -shared -fPIC -w -fwrapv -frounding-math -ffp-contract=off -lm -o"
    subprocess.run([*gcc.split(), tmp_path / "host"], input=host.encode(), check=True)
    expected, actual = np.zeros((2, len(table), COUNT), inputs.dtype)
    c.CDLL(tmp_path / "host").k(inputs.ctypes, expected.ctypes)

    index = "int i = blockIdx.x * blockDim.x + threadIdx.x;"
    image = cubin(f'{COMMON}extern "C" __global__ {head} {index} {body(0)}', major, capability)
    driver(CAPABILITY=capability).enter().run(image, inputs, actual, grid=COUNT // 64, block=64)

    for (text, _, ulps), got, wanted in zip(table, actual, expected, strict=True):
        is_right = got == wanted
        if kind != "u64":
            with np.errstate(all="ignore"):
                is_right &= np.signbit(got) == np.signbit(wanted)
                # Within a few ulp of the largest number, an overflow is allowed.
                error = abs(
                    np.clip(got, -np.finfo(got.dtype).max, np.finfo(got.dtype).max) - wanted
                )
                is_right |= error < ulps * np.spacing(abs(wanted) / 2) * 2
                is_right |= np.isnan(got) & np.isnan(wanted)
        wrong = np.flatnonzero(~is_right)[:3]
        assert is_right.all(), (text, inputs[:, wrong], got[wrong], wanted[wrong])


def kernel(body, params="int *x"):
    return f'extern "C" __global__ void k({params}) {{ const int t = threadIdx.x; {body} }}'


@pytest.mark.parametrize("major", [12, 13])
def test_threads_cooperate(driver, major):
    prelude = (ROOT / "runtime/device/src/gpu/prelude.h").read_text()
    body = """
        __shared__ int part[96], count;
        if (t == 0) count = 0;
        const int4 four = ((const int4 *)x)[blockIdx.x * 96 + t];
        int own = part[t] = four.x + four.y + four.z + four.w;
        __syncthreads();
        atomicAdd(&count, part[95 - t] * t);
        atomicMin(out + 1, own), atomicMax(out + 2, own);
        atomicAdd(real, fast_rsqrtf(4 << 2 * (t % 3)));
        for (int old = 0, seen; (seen = atomicCAS(out + 3, old, old + own)) != old;) old = seen;
        atomicAdd(out + 5, __popc(__ballot_sync(~0u, own > 0)));
        for (int step = 16; step; step /= 2) own += __shfl_down_sync(~0u, own, step);
        if (t % 32 == 0) atomicAdd(out + 4, own);
        __syncthreads();
        if (t == 0) atomicAdd(out, count);
    """
    source = prelude + kernel(body, "int *x, int *out, double *real")
    x = np.random.default_rng(2).integers(-99, 99, (3, 96, 4), np.int32)
    out, real, own = np.zeros(6, np.int32), np.zeros(1), x.sum(2)
    driver().enter().run(cubin(source, major), x, out, real, grid=3, block=96)
    weighted = (own[:, ::-1] * np.arange(96)).sum()
    assert [*out] == [weighted, own.min(), own.max(), own.sum(), own.sum(), 32 * (own > 0).sum()]
    assert real[0] == 96 * (1 / 2 + 1 / 4 + 1 / 8)


@pytest.mark.parametrize(
    ("body", "error"),
    [
        ("x[t + 1] = 0;", "ILLEGAL_ADDRESS"),
        ("x[t - 1] = 0;", "ILLEGAL_ADDRESS"),
        ("__shared__ int a[63], b[64]; a[t] = b[t] = t; x[t] = a[x[t]] + b[x[t]];", "ILLEGAL"),
        ("int a[9]; for (int i = 0; i < 9; i++) a[i] = x[i]; x[t] = a[t];", "ILLEGAL_ADDRESS"),
        ("*(i64 *)(x + 1) = 0;", "MISALIGNED_ADDRESS"),
        ("if (t < 40) __syncthreads(); x[t] = 0;", "LAUNCH_FAILED"),
        ("if (t == 63) __trap();", "LAUNCH_FAILED"),
    ],
)
def test_a_bad_kernel_breaks_the_context(driver, body, error):
    cuda = driver().enter()
    with pytest.raises(DriverError, match=error):
        cuda.run(cubin("typedef long long i64;" + kernel(body)), np.zeros(64, np.int32), block=64)
    with pytest.raises(DriverError, match=error):
        cuda.get("MemAlloc_v2", U64(1))


def test_unsuitable_code_and_launches_are_refused(driver, capfd):
    image = cubin(kernel("x[t] = 1;"))
    with pytest.raises(DriverError, match="INVALID_PTX"):
        driver().enter().load(cubin(kernel('asm volatile("pmevent 1;");')))
    assert "unknown instruction in `pmevent 1`" in capfd.readouterr().err
    with pytest.raises(DriverError, match="INVALID_VALUE"):
        driver(THREADS_MAX=64).enter().run(image, np.zeros(65, np.int32), block=65)
    with pytest.raises(DriverError, match="INVALID_IMAGE"):
        driver(DRIVER_VERSION=12080).enter().load(image)
    with pytest.raises(DriverError, match="NO_BINARY_FOR_GPU"):
        driver(CAPABILITY=90).enter().load(image)


@pytest.mark.parametrize("skipped", ["", 0, 1])
def test_work_runs_only_when_a_wait_needs_it(driver, tmp_path, skipped):
    cuda = driver(LOG=tmp_path / "log", SKIP_WAIT=skipped).enter()
    first, second = (cuda.get("StreamCreate", 1) for _ in range(2))
    uploaded, done = cuda.get("EventCreate", 1), cuda.get("EventCreate", 0)
    source, target, later = (cuda.pinned(4) for _ in range(3))
    pointer, size = cuda.get("MemAlloc_v2", U64(4)), U64(4)
    with pytest.raises(DriverError, match="INVALID_VALUE"):
        cuda("MemcpyHtoDAsync_v2", pointer, b"not pinned", size, first)
    cuda("MemcpyHtoDAsync_v2", pointer, source.ctypes, size, first)
    cuda("EventRecord", uploaded, first)
    cuda("StreamWaitEvent", second, uploaded, 0)
    cuda("MemcpyDtoHAsync_v2", target.ctypes, pointer, size, second)
    cuda("EventRecord", done, second)
    cuda("MemcpyDtoHAsync_v2", later.ctypes, pointer, size, second)
    source[:] = 5
    cuda("EventSynchronize", done)
    assert (target[0], later[0]) == (5 if skipped == "" else 0x7F, 0x7F)
    assert ("skipped" in (tmp_path / "log").read_text()) == (skipped != "")
    cuda("MemFree_v2", pointer)


def test_resources_belong_to_their_context(driver):
    cuda = driver(GPUS=2, MEMORY=100)
    cuda("Init", 0)
    with pytest.raises(DriverError, match="INVALID_CONTEXT"):
        cuda.get("MemAlloc_v2", U64(1))
    pointer, stream = cuda.enter(0).get("MemAlloc_v2", U64(60)), cuda.get("StreamCreate", 1)
    with pytest.raises(DriverError, match="OUT_OF_MEMORY"):
        cuda.get("MemAlloc_v2", U64(60))
    own = cuda.enter(1).get("MemAlloc_v2", U64(60))
    with pytest.raises(DriverError, match="INVALID_VALUE"):
        cuda("MemsetD8Async", pointer, 0, U64(1), None)
    with pytest.raises(DriverError, match="INVALID_HANDLE"):
        cuda("MemsetD8Async", own, 0, U64(1), stream)


def test_visible_devices_and_exclusive_mode(driver, tmp_path):
    holder = driver(GPUS=3, EXCLUSIVE=tmp_path).enter(2)
    prefix = "GPU-" + holder.text("DeviceGetUuid_v2", 2)[:4].hex()
    cuda = driver(CUDA_VISIBLE_DEVICES=f"{prefix},0,7,1").enter(1)
    assert cuda.get("DeviceGetCount").value == 2
    assert cuda.text("DeviceGetName", 64, 0).startswith(b"CUDA stand-in (not a GPU) #2\0")
    with pytest.raises(DriverError, match="DEVICE_UNAVAILABLE"):
        cuda.enter(0)
    holder("DevicePrimaryCtxRelease_v2", 2)
    cuda.enter(0)
    with pytest.raises(DriverError, match="NO_DEVICE"):
        driver(CUDA_VISIBLE_DEVICES="").enter()


@pytest.mark.parametrize(("kind", "error"), [("sticky", "ILLEGAL"), ("oom", "OUT_OF_MEMORY")])
def test_a_fault_strikes_once(driver, tmp_path, kind, error):
    (tmp_path / "token").touch()
    image, x = cubin(kernel("x[t] += 1;")), np.zeros(1, np.int32)
    cuda = driver(FAULT=f"{kind}:0:2:{tmp_path / 'token'}").enter()
    cuda.run(image, x)
    with pytest.raises(DriverError, match=error):
        cuda.run(image, x)
    cuda = driver().enter()
    cuda.run(image, x)
    cuda.run(image, x)
    assert x[0] == 3
