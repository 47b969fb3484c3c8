"""`gpuyard gpu`: quarantines, releases or resets a GPU by hand."""

from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

import click

from gpuyard.cli import cluster, completion
from gpuyard.cli.render.lines import printable, show, wrapped
from gpuyard.cli.render.output import output_option, print_json
from gpuyard.errors import GpuyardError, UsageError
from gpuyard.operate import quarantine, reset
from gpuyard.operate.quarantine import Outcome
from gpuyard.operate.reset import ResetOutcome

T = TypeVar("T")


@click.group("gpu")
def command() -> None:
    """Quarantine, release or reset a GPU by hand. GPU is an index or a UUID."""


def _subcommand(
    act: Callable[..., Awaitable[T]], describe: Callable[[T], str], seconds: int, help: str
) -> None:
    """Adds a command. `describe` returns a sentence for success, and raises for anything else."""

    @command.command(act.__name__, help=help)
    @click.argument("node", shell_complete=completion.nodes)
    @click.argument("gpu", required=False)
    @click.option("--gpu", "named", metavar="GPU", help="Another way to give the index or UUID.")
    @click.option("--reason", default="", help="The reason, which is recorded in an Event.")
    @click.option(
        "--timeout",
        type=click.IntRange(0, 3600),
        metavar="SECONDS",
        default=seconds,
        show_default=True,
        help="How long to wait for the agent.",
    )
    @cluster.options
    @output_option
    def run(
        node: str,
        gpu: str | None,
        named: str | None,
        reason: str,
        timeout: int,
        kubeconfig: Path | None,
        context: str | None,
        output: str,
    ) -> None:
        if bool(gpu) == bool(named):
            raise UsageError(
                "Name one GPU, by its index or UUID.", f"`gpuyard status {node}` lists them."
            )
        outcome = cluster.run(
            cluster.client(kubeconfig, context),
            lambda client: act(client, node, gpu or named, reason, seconds=timeout),
        )
        if output == "json":
            print_json(outcome)
        text = describe(outcome)
        if output != "json":
            show(wrapped(text))


def _name(outcome: Outcome | ResetOutcome) -> str:
    gpu = outcome.gpu
    return f"{gpu.uuid if gpu.index is None else f'GPU {gpu.index}'} of {outcome.node}"


def _describe_reset(outcome: ResetOutcome) -> str:
    gpu, name, status = outcome.gpu, _name(outcome), outcome.reset
    if outcome.done:
        state = "is back in service" if gpu.state == "Ready" else f"stays {gpu.reason.lower()}"
        return f"{name} was reset, and {state}. {status.message if status else ''}".strip()
    if not status or status.state == "Waiting":
        cause = status.message if status else "Its agent did not answer."
        text = f"The reset of {name} did not begin in time, and its request is withdrawn. {cause}"
    elif status.state == "Running":
        text = f"The reset of {name} is still running."
    elif status.state == "Succeeded":
        cause = f"{gpu.fault or gpu.reason}. {gpu.message}"
        text = f"{name} was reset, but is not back in service: it reports {cause}"
    else:
        verb = "was refused" if status.state == "Refused" else "failed"
        text = f"The reset of {name} {verb}. {status.message}"
    raise GpuyardError(printable(text.strip()), f"See `gpuyard status {outcome.node}`.")


def _describe(state: str, outcome: Outcome) -> str:
    gpu, name = outcome.gpu, _name(outcome)
    if not outcome.done:
        why = f"{outcome.stale}." if outcome.stale else f"it reports {gpu.reason}. {gpu.message}"
        raise GpuyardError(
            printable(f"The request is stored, but {name} is not {state} yet: {why}"),
            f"The agent acts on it when it can. See `gpuyard status {outcome.node}`.",
        )
    text = f"{name} is {state}."
    if outcome.holders:
        text += f" These pods hold it, and keep running: {', '.join(outcome.holders)}."
    return text


_subcommand(
    quarantine.quarantine,
    partial(_describe, "quarantined"),
    quarantine.WAIT_SECONDS,
    "Give a GPU no new pods until it is released. Pods that hold it keep running.",
)
_subcommand(
    quarantine.release,
    partial(_describe, "released"),
    quarantine.WAIT_SECONDS,
    "Return a GPU to service: end its quarantine, and clear its recorded faults.",
)
_subcommand(
    reset.reset,
    _describe_reset,
    reset.WAIT_SECONDS,
    "Reset a GPU that no pod holds, and wait until it is back in service. The node's other GPUs "
    "keep working.",
)
