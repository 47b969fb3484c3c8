"""The RHEL and SUSE subscription files that a driver image needs to install kernel headers."""

from collections.abc import Collection
from typing import Literal, NamedTuple


class SubscriptionFile(NamedTuple):
    """A file or directory on the host, and where the driver image looks for it."""

    host_path: str
    mount_path: str
    type: Literal["Directory", "File"]
    required: bool = True


_SUSE = (
    SubscriptionFile("/etc/zypp/credentials.d", "/etc/zypp/credentials.d", "Directory"),
    SubscriptionFile("/etc/SUSEConnect", "/etc/SUSEConnect", "File", required=False),
)
# By the ID in /etc/os-release.
FILES: dict[str, tuple[SubscriptionFile, ...]] = {
    "rhel": (
        SubscriptionFile("/etc/pki/entitlement", "/run/secrets/etc-pki-entitlement", "Directory"),
        SubscriptionFile("/etc/rhsm", "/run/secrets/rhsm", "Directory"),
        SubscriptionFile("/etc/yum.repos.d/redhat.repo", "/run/secrets/redhat.repo", "File"),
    ),
    "sles": _SUSE,
    "sl-micro": _SUSE,
}


def missing(os_id: str, present: Collection[str]) -> str:
    """Returns a message that names the required files not in `present`, or "" if there are none."""
    required = (file.host_path for file in FILES.get(os_id, ()) if file.required)
    if not (absent := [path for path in required if path not in present]):
        return ""
    register = "subscription-manager register" if os_id == "rhel" else "SUSEConnect"
    return (
        "The driver image needs the node's subscription to install kernel headers, and these are "
        f"missing or empty: {', '.join(absent)}. Register the node with `{register}`, or install "
        "a driver on the host."
    )
