"""Fetches and unpacks Debian and Ubuntu packages without touching the host's apt or dpkg state."""

import os
import platform
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path

from gpuyard.errors import GpuyardError
from gpuyard.sandbox.programs.catalog import Progress, last_line

# Read after the host's own settings, so that its proxies and credentials still apply.
# Its hooks do not: they would refresh the host's caches and notify its services.
_SETTINGS = """\
#clear APT::Update;
#clear APT::Default-Release;
APT::Update::Error-Mode "any";
APT::Get::AllowUnauthenticated "false";
Acquire::AllowInsecureRepositories "false";
Acquire::GzipIndexes "false";
Acquire::Retries "2";
Dir::Cache "{state}";
Dir::Cache::pkgcache "packages.bin";
Dir::Cache::srcpkgcache "";
Dir::Etc::SourceList "{state}/sources.list";
Dir::Etc::SourceParts "{state}/empty";
Dir::Etc::Preferences "/dev/null";
Dir::Etc::PreferencesParts "{state}/empty";
Dir::State "{state}";
Dir::State::Lists "{state}/lists";
Dir::State::Status "/dev/null";
"""
_COMMAND_SECONDS = 1200
_POLL_SECONDS = 0.2


def unpack(packages: Sequence[str], scratch: Path, progress: Progress) -> Path:
    """Fetch `packages` with their signatures verified, and return the tree of their files."""
    system = platform.freedesktop_os_release()
    if system["ID"] not in ("debian", "ubuntu"):
        raise GpuyardError(f"packages are fetched on Debian and Ubuntu, and this is {system['ID']}")
    for name in ("empty", "lists/partial", "debs"):
        (scratch / name).mkdir(parents=True)
    (scratch / "apt.conf").write_text(_SETTINGS.format(state=scratch))
    apt_get = ["apt-get", "-c", str(scratch / "apt.conf")]

    failure = GpuyardError("apt's sources name no mirror of this distribution")
    listing = ["indextargets", "--no-release-info", "--format", "$(REPO_URI) $(RELEASE)"]
    for mirror in mirrors(_run(["apt-get", *listing, "Component: main"], scratch), system):
        (scratch / "sources.list").write_text(sources(mirror, system))
        try:
            _run([*apt_get, "update"], scratch)
            _download([*apt_get, "download", *packages], scratch / "debs", progress)
        except GpuyardError as error:
            failure = error
            continue
        for deb in (scratch / "debs").glob("*.deb"):
            _run(["dpkg", "-x", str(deb), "tree"], scratch)
        return scratch / "tree"
    raise failure


def mirrors(targets: str, system: dict[str, str]) -> list[str]:
    """Returns the likely mirrors of the distribution in lines of "ADDRESS SUITE", best first.

    A vendor's repository can use the same suite name. Such a repository fails the signature check.
    """
    suites = {system.get("VERSION_CODENAME"), "oldstable", "stable", "testing", "unstable", "sid"}
    rows = (line.rpartition(" ") for line in targets.splitlines())
    found = dict.fromkeys(address for address, _, suite in rows if suite in suites)
    return sorted(found, key=lambda address: not address.rstrip("/").endswith(system["ID"]))


def sources(mirror: str, system: dict[str, str]) -> str:
    """Returns the content of a sources.list for one mirror."""
    if system["ID"] == "debian":
        suites = ["trixie main"]  # Older releases have a containerd without CDI.
    else:
        own = system["VERSION_CODENAME"]
        suites = [f"{own} main universe", f"{own}-updates main universe"]
    keyring = f"/usr/share/keyrings/{system['ID']}-archive-keyring.gpg"
    options = f"[arch=amd64 target=Packages signed-by={keyring}]"
    return "".join(f"deb {options} {mirror} {suite}\n" for suite in suites)


def _download(command: list[str], into: Path, progress: Progress) -> None:
    # Each line is: 'ADDRESS' FILE SIZE CHECKSUM
    planned = [line.split() for line in _run([*command, "--print-uris"], into).splitlines()]

    def report() -> None:
        for _, name, size, *_ in planned:
            done = (into / name).stat().st_size if (into / name).exists() else 0
            progress(name.partition("_")[0], done, int(size))

    _run(command, into, report)
    report()


def _run(command: list[str], cwd: Path, meanwhile: Callable[[], None] = lambda: None) -> str:
    try:
        process = subprocess.Popen(
            command,
            cwd=cwd,
            env=os.environ | {"LC_ALL": "C"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
    except OSError as error:
        raise GpuyardError(f"{command[0]} does not run: {error.strerror}") from error
    with process:
        try:
            for _ in range(int(_COMMAND_SECONDS / _POLL_SECONDS)):
                try:
                    output, errors = process.communicate(timeout=_POLL_SECONDS)
                    break
                except subprocess.TimeoutExpired:
                    meanwhile()
            else:
                raise GpuyardError(f"{command[0]} did not end in {_COMMAND_SECONDS} seconds")
        finally:
            process.kill()
    if process.returncode != 0:
        cause = next((line[3:] for line in errors.splitlines() if line.startswith("E: ")), "")
        raise GpuyardError(f"{command[0]} says: {(cause or last_line(errors)).rstrip('.')}")
    return output
