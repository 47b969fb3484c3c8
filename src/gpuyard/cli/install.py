"""gpuyard install"""

import asyncio
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, get_args

import click
import yaml

from gpuyard.api import names
from gpuyard.cli import cluster
from gpuyard.cli.output import console, print_json
from gpuyard.errors import UsageError
from gpuyard.install import apply, manifests, preflight, rollout
from gpuyard.install.options import MOST_CONTROLLERS, Injection, InstallOptions, Platform
from gpuyard.kube.client import Client
from gpuyard.model.words import some


@click.command("install")
@click.option("--image", metavar="REF", help="gpuyard's image. Required, except in a sandbox.")
@click.option(
    "--image-pull-secret",
    "image_pull_secrets",
    metavar="NAME",
    multiple=True,
    help=f"A Secret in {names.NAMESPACE} for the image's registry. May be repeated.",
)
@click.option(
    "--platform",
    type=click.Choice(get_args(Platform)),
    help="The kind of cluster.  [default: detected; plain for --dry-run]",
)
@click.option(
    "--injection",
    type=click.Choice(get_args(Injection)),
    default="auto",
    show_default=True,
    help="How containers get their GPUs.",
)
@click.option(
    "--driver-root",
    metavar="DIR",
    help="Where the nodes keep the driver's files, if in none of the usual places.",
)
@click.option(
    "--controller-replicas",
    type=click.IntRange(1, MOST_CONTROLLERS),
    metavar="N",
    default=1,
    show_default=True,
    help="One leads, and the others stand by.",
)
@click.option(
    "--tolerate",
    metavar="KEY",
    multiple=True,
    help="A further taint for the controller to tolerate. May be repeated.",
)
@click.option(
    "--runtime-class/--no-runtime-class",
    default=True,
    help="Offer the RuntimeClass nvidia if there is none, or do not.",
)
@click.option(
    "--service-monitor", is_flag=True, help="Have the Prometheus Operator scrape gpuyard."
)
@click.option("--dry-run", is_flag=True, help="Print the objects and change nothing.")
@click.option(
    "-o",
    "--output",
    type=click.Choice(["yaml", "json"]),
    help="The format for --dry-run.  [default: yaml]",
)
@click.option("--wait/--no-wait", default=True, help="Wait until every pod is ready, or do not.")
@click.option(
    "--timeout",
    type=click.IntRange(1, 86400),
    metavar="SECONDS",
    default=300,
    show_default=True,
    help="How long to wait.",
)
@cluster.options
def command(
    image: str | None,
    platform: Platform | None,
    dry_run: bool,
    output: str | None,
    wait: bool,
    timeout: int,
    kubeconfig: Path | None,
    context: str | None,
    **chosen: Any,
) -> None:
    """Install or upgrade gpuyard on a cluster.

    It is safe to repeat. Options are not remembered: give them each time.
    """
    if output and not dry_run:
        raise UsageError("--output goes with --dry-run.", "Add --dry-run, or leave --output out.")
    connect = partial(cluster.client, kubeconfig, context)
    options = InstallOptions(
        image=asyncio.run(_sandbox_image(connect)) if image is None else image,
        platform=platform or "plain",
        **chosen,
    )
    if not dry_run:
        asyncio.run(_install(connect(), options, timeout if wait else None, detect=not platform))
    elif output == "json":
        print_json({"apiVersion": "v1", "kind": "List", "items": manifests.objects(options)})
    else:
        click.echo(yaml.safe_dump_all(manifests.objects(options), sort_keys=False), nl=False)


async def _sandbox_image(connect: Callable[[], Client]) -> str:
    async with connect() as client:
        if image := await preflight.sandbox_image(client):
            return image
    raise UsageError(
        "This cluster is not a sandbox, so gpuyard does not know which image to run.",
        "Push gpuyard's image to a registry that the nodes can reach, and pass it as --image.",
    )


async def _install(
    client: Client, options: InstallOptions, timeout: int | None, *, detect: bool
) -> None:
    progress = partial(console(stderr=True).print, soft_wrap=True)
    result = "`kubectl get gpunodes` shows the nodes as their agents start."
    async with client:
        await apply.install(client, options, detect=detect, progress=progress)
        if timeout is not None:
            result = _summary(await rollout.wait(client, timeout, progress=progress))
    console().print(f"gpuyard is installed. {result}", soft_wrap=True)


def _summary(outcome: rollout.Outcome) -> str:
    if not outcome.agents:
        return "No node has a GPU yet; one that joins needs no further step."
    running = f"The agent runs on {outcome.agents} node{'s' * (outcome.agents > 1)}."
    if not outcome.standing_back:
        return running
    return (
        f"{running} It stands back on {some(outcome.standing_back)}, where another device plugin "
        "serves the GPUs: see `gpuyard migrate --help`."
    )
