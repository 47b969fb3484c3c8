"""`gpuyard eks`: creates a cluster on Amazon EKS, and logs in to it."""

import asyncio
from pathlib import Path

import click

from gpuyard.cli.render import steps
from gpuyard.cli.render.output import console, print_json
from gpuyard.clouds.registry import load_provider

_region = click.option(
    "--region", default="", metavar="NAME", help="[default: that of your AWS configuration]"
)


@click.group("eks")
def command() -> None:
    """Make an Amazon EKS cluster that can take GPU pools, and log in to it."""


@command.command()
@click.argument("name")
@_region
@click.option("--kubernetes-version", default="", metavar="X.Y", help="[default: EKS's]")
@click.option(
    "--subnet",
    multiple=True,
    metavar="ID",
    help="Repeat it for two or more zones.  [default: those of the default VPC]",
)
@click.option(
    "--system-type",
    default="t3.medium",
    show_default=True,
    metavar="TYPE",
    help="The instance type of the nodes for DNS and the controller.",
)
@click.option(
    "--system-nodes", type=click.IntRange(1, 100), default=2, show_default=True, help="How many."
)
@click.option(
    "--admin", multiple=True, metavar="ARN", help="An IAM role or user to make an admin, like you."
)
@click.option(
    "--kubeconfig",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The file to add the cluster to.  [default: $KUBECONFIG, or ~/.kube/config]",
)
@click.option("--dry-run", is_flag=True, help="Show the plan, and change nothing.")
def bootstrap(
    name: str,
    region: str,
    kubernetes_version: str,
    subnet: tuple[str, ...],
    system_type: str,
    system_nodes: int,
    admin: tuple[str, ...],
    kubeconfig: Path | None,
    dry_run: bool,
) -> None:
    """Create the cluster NAME with its roles, a small system group and a kubeconfig context.

    It is safe to run again, and then does only what is left.
    """
    load_provider("eks")
    from gpuyard.clouds.eks.provision.bootstrap import Request, plan

    request = Request(
        name=name,
        region=region,
        version=kubernetes_version,
        subnets=subnet,
        system_type=system_type,
        system_nodes=system_nodes,
        admins=admin,
        kubeconfig=kubeconfig,
    )
    left = asyncio.run(plan(request))
    steps.show(left)
    if not dry_run:
        asyncio.run(steps.run(left))
        console().print(f"The cluster {name} is ready. Next: gpuyard install")


@command.command()
@click.argument("name")
@_region
def token(name: str, region: str) -> None:
    """Print a login to the cluster NAME. kubectl runs this, as the kubeconfig tells it to."""
    load_provider("eks")
    from gpuyard.clouds.eks.provision.login import credential

    print_json(credential(name, region))
