"""NVIDIA's Xid error codes, grouped by the first action that NVIDIA's Xid catalogue asks for.

To add or reclassify an Xid, edit `_NAMES`, and `CLEARED_BY_CUDA_CHECK` if the CUDA check can clear
it. Nothing else has to change: `model.health.xid_fault` turns these tables into faults. Adding a
code to `ENDS_WORK` makes repair evict the pods on its GPU.

The tables follow the catalogue of October 2025. Codes that the catalogue lists as unused, or gives
no action for, are left out unless their meaning is plain.
"""

from collections.abc import Iterable
from typing import Literal

# "application" and "harmless" Xids are only counted in the metrics. The other kinds take the GPU
# out of service until it is reset, or until someone has serviced and released it.
Kind = Literal["application", "reset", "service", "harmless"]

_NAMES: dict[Kind, dict[str, Iterable[int]]] = {
    "application": {
        "a program stalled the GPU": (8,),
        "bad command stream": (11, 25, 32),
        "exception in a kernel": (13,),
        "bad memory access": (31,),
        "copy engine error": (39, 40, 41, 70, 71, 72, 75, 76, 77, 85, *range(126, 136)),
        "a program was stopped after its own fault": (43,),
        "a program's work was cleaned up": (45, 174),
        "video engine error": (47, 60, 65, 68, 73, 83, 84, 88, 89, 96, 97, 98, 142),
        "graphics class error": (69,),
        "corrupt data was sent to the GPU": (80,),
        "JPEG engine error": (82, *range(99, 106)),
        "optical flow engine error": (86, 139),
        "memory error, contained to one program": (94,),
    },
    "harmless": {
        "firmware notice": (37, 38),
        "fault during a context switch": (44,),
        # `HealthSample.remap_pending` shows whether the GPU needs a reset.
        "a memory row was marked for replacement": (63,),
        "illegal access by the driver": (66, 67),
        "many corrected memory errors": (92,),
        "InfoROM wear limit passed": (93,),
        "test message": (106, 107),
        "corrected error on the link to the CPU": (121,),
        "NVLink privilege error": (137,),
        "CUDA fast path error": (141,),
        "deep learning accelerator error": (152, 153),
        "recovery advice for another Xid": (154,),
        "a unit could not be retired": (157, 161),
        "a memory channel was marked for retirement": (160,),
        "power smoothing notice": range(162, 166),
        "details of an Xid 48": (171, 172),
        "corrected PCIe errors": (176,),
    },
    "reset": {
        "the GPU stopped processing": (46,),
        "double-bit memory error": (48,),
        "a microcontroller halted": (62, 169),
        "NVLink error": (74, *range(144, 151), 155),
        "the GPU fell off the bus": (79,),
        "memory error, not contained": (95,),
        "a context switch timed out": (109,),
        "security fault": (110,),
        "the GPU's firmware did not answer": (119,),
        "error in the GPU's firmware": (120,),
        "link training failed": (136,),
        "memory error, not recovered": (140,),
        "the GPU failed to initialise": (143,),
        "key rotation failed": (151,),
        "a unit was marked for retirement": (156,),
        "fatal timeout": (158,),
        "error on the link to the CPU": (159,),
        "fatal PCIe timeout": (167,),
    },
    "service": {
        "auxiliary power is not connected": (54,),
        "a bad memory row could not be replaced": (64,),
        "the vGPU does not suit the host's driver": (78,),
    },
}

# The description and kind of each code.
CATALOGUE: dict[int, tuple[str, Kind]] = {
    code: (name, kind)
    for kind, names in _NAMES.items()
    for name, codes in names.items()
    for code in codes
}

DOUBLE_BIT_ERROR = 48
ROW_REMAPPED = 63
RECOVERY_ACTION_CHANGED = 154

# After these "reset" Xids, passing the CUDA check is enough to return the GPU to service: a GPU
# that still needs the reset fails the check or shows that in its `HealthSample`.
CLEARED_BY_CUDA_CHECK = frozenset({46, 62, 79, 109, 119, 120, 143, 158, 159, 167, 169})

# No CUDA work on the device outlives these. Xid 48 joins them on a GPU that cannot contain memory
# errors. Work can outlive the others, such as a single timeout (119) or a broken NVLink, so those
# end it only if the driver asks for an immediate reset.
ENDS_WORK = frozenset({46, 62, 79, 95, 110, 120, 140, 143, 151, 158, 167, 169})

# A job can cause Xid 109 again and again, and the catalogue ignores 159 unless UVM is affected.
NOT_COUNTED = frozenset({109, 159})

# NVLink 5 reports harmless notices under the same codes as its failures. Only the line in the
# kernel log tells them apart.
WITH_SEVERITY = frozenset(range(144, 151))
