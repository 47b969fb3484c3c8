"""gpuyard install"""

import asyncio
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import get_args

import click
import yaml

from gpuyard.api import names
from gpuyard.cli import cluster
from gpuyard.cli.output import console, print_json
from gpuyard.errors import UsageError
from gpuyard.install import apply, manifests, rollout
from gpuyard.install.options import Injection, InstallOptions
from gpuyard.kube import kinds
from gpuyard.kube.client import Client
from gpuyard.kube.objects import MetadataOnly


@click.command("install")
@click.option("--image", metavar="REF", help="gpuyard's image. Required, except in a sandbox.")
@click.option(
    "--image-pull-secret",
    "secrets",
    metavar="NAME",
    multiple=True,
    help=f"A Secret in {names.NAMESPACE} for the image's registry. May be repeated.",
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
@click.option("--dry-run", is_flag=True, help="Print the objects and change nothing.")
@click.option(
    "-o",
    "--output",
    type=click.Choice(["yaml", "json"]),
    help="The format for --dry-run.  [default: yaml]",
)
@click.option("--wait/--no-wait", default=True, help="Wait until every agent is ready, or do not.")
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
    secrets: tuple[str, ...],
    injection: Injection,
    driver_root: str | None,
    dry_run: bool,
    output: str | None,
    wait: bool,
    timeout: int,
    kubeconfig: Path | None,
    context: str | None,
) -> None:
    """Install or upgrade gpuyard on a cluster.

    It is safe to repeat. Options are not remembered: give them each time.
    """
    if output and not dry_run:
        raise UsageError("--output goes with --dry-run.", "Add --dry-run, or leave --output out.")
    connect = partial(cluster.client, kubeconfig, context)
    options = InstallOptions(
        image=asyncio.run(_sandbox_image(connect)) if image is None else image,
        image_pull_secrets=secrets,
        injection=injection,
        driver_root=driver_root,
    )
    if not dry_run:
        asyncio.run(_install(connect(), options, timeout if wait else None))
    elif output == "json":
        print_json({"apiVersion": "v1", "kind": "List", "items": manifests.objects(options)})
    else:
        click.echo(yaml.safe_dump_all(manifests.objects(options), sort_keys=False), nl=False)


async def _sandbox_image(connect: Callable[[], Client]) -> str:
    async with connect() as client:
        system = await client.get(kinds.NAMESPACE, "kube-system", MetadataOnly)
    if image := system.metadata.annotations.get(f"{names.GROUP}/sandbox-image"):
        return image
    raise UsageError(
        "This cluster is not a sandbox, so gpuyard does not know which image to run.",
        "Push gpuyard's image to a registry that the nodes can reach, and pass it as --image.",
    )


async def _install(client: Client, options: InstallOptions, timeout: int | None) -> None:
    progress = partial(console(stderr=True).print, soft_wrap=True)
    async with client:
        await apply.install(client, options, progress=progress)
        if timeout is None:
            result = "`kubectl get gpunodes` shows the nodes as their agents start."
        elif agents := await rollout.wait(client, timeout, progress=progress):
            result = f"The agent is ready on {agents} node{'s' * (agents > 1)}."
        else:
            result = "No node has a GPU yet; one that joins needs no further step."
    console().print(f"gpuyard is installed. {result}", soft_wrap=True)
