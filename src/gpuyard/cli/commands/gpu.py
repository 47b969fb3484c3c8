"""`gpuyard gpu`: quarantines a GPU by hand, or releases it."""

from collections.abc import Awaitable, Callable
from pathlib import Path

import click

from gpuyard.cli import cluster, completion
from gpuyard.cli.render.lines import printable, show, wrapped
from gpuyard.cli.render.output import output_option, print_json
from gpuyard.errors import GpuyardError, UsageError
from gpuyard.operate import quarantine
from gpuyard.operate.quarantine import Outcome


@click.group("gpu")
def command() -> None:
    """Quarantine a GPU by hand, or release it. GPU is an index or a UUID."""


def _subcommand(act: Callable[..., Awaitable[Outcome]], state: str, help: str) -> None:
    @command.command(act.__name__, help=help)
    @click.argument("node", shell_complete=completion.nodes)
    @click.argument("gpu", required=False)
    @click.option("--gpu", "named", metavar="GPU", help="Another way to give the index or UUID.")
    @click.option("--reason", default="", help="The reason, kept in the GpuNode and in an Event.")
    @click.option(
        "--timeout",
        type=click.IntRange(0, 3600),
        metavar="SECONDS",
        default=quarantine.WAIT_SECONDS,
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
        _report(outcome, state, quiet=output == "json")


def _report(outcome: Outcome, state: str, *, quiet: bool) -> None:
    gpu = outcome.gpu
    name = f"{gpu.uuid if gpu.index is None else f'GPU {gpu.index}'} of {outcome.node}"
    if not outcome.done:
        why = f"{outcome.stale}." if outcome.stale else f"it reports {gpu.reason}. {gpu.message}"
        raise GpuyardError(
            printable(f"The request is stored, but {name} is not {state} yet: {why}"),
            f"The agent acts on it when it can. See `gpuyard status {outcome.node}`.",
        )
    text = f"{name} is {state}."
    if outcome.holders:
        text += f" These pods hold it, and keep running: {', '.join(outcome.holders)}."
    if not quiet:
        show(wrapped(text))


_subcommand(
    quarantine.quarantine,
    "quarantined",
    "Give a GPU no new pods until it is released. Pods that hold it keep running.",
)
_subcommand(
    quarantine.release,
    "released",
    "Return a GPU to service: end its quarantine, and clear its recorded faults.",
)
