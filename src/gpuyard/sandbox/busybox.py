"""The busybox applets and user accounts that the sandbox's images and node roots share."""

import subprocess
from pathlib import Path

PASSWD = b"root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/:/bin/false\n"
GROUP = b"root:x:0:\nnogroup:x:65534:\n"


def applets(busybox: Path) -> set[str]:
    """Returns the names of the commands that a busybox program provides."""
    listing = subprocess.run([busybox, "--list"], capture_output=True, check=True, timeout=60)
    return set(listing.stdout.decode().split()) - {"busybox"}
