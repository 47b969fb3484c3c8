"""What images and node roots share: busybox's applets and the accounts."""

import subprocess
from pathlib import Path

PASSWD = b"root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/:/bin/false\n"
GROUP = b"root:x:0:\nnogroup:x:65534:\n"


def applets(busybox: Path) -> set[str]:
    listing = subprocess.run([busybox, "--list"], capture_output=True, check=True, timeout=60)
    return set(listing.stdout.decode().split()) - {"busybox"}
