"""Makes ctypes open the simulator's fake libraries in place of simulated driver files."""

import ctypes
import os

# The dynamic loader reads this once, when the process starts.
_SEARCH_PATH = os.environ.get("LD_LIBRARY_PATH", "")


class CDLL(ctypes.CDLL):
    """A `ctypes.CDLL` that returns a fake library for a simulated libcuda or libnvidia-ml."""

    def __new__(cls, name: object, *args: object, **kwargs: object) -> "CDLL":
        path = os.fsdecode(name) if isinstance(name, str | bytes | os.PathLike) else ""
        if os.path.basename(path).startswith(("libcuda.so", "libnvidia-ml.so")):
            from gpuyard.sandbox.simulator import fake_library

            if library := fake_library.find(path, _SEARCH_PATH):
                return library  # type: ignore[return-value]
        return super().__new__(cls)


ctypes.CDLL = CDLL  # type: ignore[misc]
ctypes.cdll = ctypes.LibraryLoader(CDLL)
