"""The Node labels that agents write, which are the only ones that the admission policy allows.

Other labels under the same prefixes belong to administrators or to the controller. For example,
`gpuyard.io/pool` puts a node in a pool, and `nvidia.com/mig.config` chooses its layout.
"""

from gpuyard.api import names

# For each of a node's resources, as in `nvidia.com/mig-1g.10gb.count`.
_OF_RESOURCE = (
    "product|count|memory|replicas|sharing-strategy|multiprocessors|(slices|engines)[.].+"
)
_BY_PREFIX = {
    "nvidia.com/": (
        f"(gpu|mig-.+)[.]({_OF_RESOURCE})",
        "gpu[.](present|machine|family|mode|clique|compute[.].+)",
        "cuda[.].+",
        "mig[.](strategy|capable|config[.]state)",
        "mps[.]capable",
        "vgpu[.]present",
    ),
    "feature.node.kubernetes.io/": (
        "(pci|kernel|cpu|storage)-.+",
        "system-os_release[.].+",
        "custom-rdma[.].+",
    ),
    f"{names.GROUP}/": (names.NO_GPU_LABEL.partition("/")[2], "count[.].+"),
}

# Has no backslash, so that it reads the same in Python, in RE2 and inside a CEL string.
PATTERN = "^({})$".format(
    "|".join(
        f"{prefix.replace('.', '[.]')}({'|'.join(keys)})" for prefix, keys in _BY_PREFIX.items()
    )
)
