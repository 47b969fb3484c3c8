"""A program that runs commands as on a laptop: no extras, and nothing that only Linux has.

It reads a list of arguments from each line, and writes each command's exit status after its output.
"""

import json
import os
import signal
import sys
import warnings
from importlib import import_module

UNIX_MODULES = ("fcntl", "grp", "pty", "pwd", "resource", "syslog", "termios", "tty")
EXTRAS = ("azure", "boto3", "botocore", "cryptography", "pyroute2", "rattler")
UNIX_NAMES = {
    os: "O_CLOEXEC O_DIRECTORY O_NOFOLLOW O_NONBLOCK chown chroot fchmod fork getegid geteuid "
    "getgid getuid killpg major makedev mkfifo mknod sched_getaffinity setsid statvfs uname",
    signal: "SIGALRM SIGCHLD SIGHUP SIGKILL SIGPIPE SIGQUIT SIGSTOP SIGUSR1 SIGWINCH alarm",
}


def leave_linux():
    # These choose their parts by the real platform.
    for name in ("aiohttp", "asyncio", "click", "subprocess", "urllib.request"):
        import_module(name)
    sys.platform = "darwin"
    del sys.modules["asyncio"].SelectorEventLoop.add_signal_handler
    for name in list(sys.modules):
        if name.partition(".")[0] in EXTRAS:
            del sys.modules[name]
    sys.modules.update(dict.fromkeys(UNIX_MODULES + EXTRAS))
    for module, names in UNIX_NAMES.items():
        for name in names.split():
            delattr(module, name)
    warnings.filterwarnings("error", category=EncodingWarning, module="gpuyard")


if __name__ == "__main__":
    leave_linux()
    from gpuyard.cli.main import main

    for line in sys.stdin.readlines():
        try:
            main(json.loads(line), prog_name="gpuyard")
        except SystemExit as end:
            print(f"\0{end.code}\0", end="", flush=True)
