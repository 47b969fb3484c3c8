"""Shell completion for the names of nodes, pods and pools."""

import asyncio

import click

from gpuyard.errors import GpuyardError
from gpuyard.kube import kinds, kubeconfig
from gpuyard.kube.client import Client
from gpuyard.kube.objects import MetadataOnly

_SECONDS = 2


def nodes(ctx: click.Context, _: click.Parameter, typed: str) -> list[str]:
    return _names(ctx, kinds.GPU_NODE, typed)


def pods(ctx: click.Context, _: click.Parameter, typed: str) -> list[str]:
    return _names(ctx, kinds.POD, typed)


def pools(ctx: click.Context, _: click.Parameter, typed: str) -> list[str]:
    return _names(ctx, kinds.GPU_POOL, typed)


def _names(ctx: click.Context, kind: kinds.Kind, typed: str) -> list[str]:
    """Returns the names that start with `typed`.

    Any failure gives no names, because an error message would corrupt the line being typed.
    """

    async def ask() -> list[MetadataOnly]:
        connection = kubeconfig.load(ctx.params.get("kubeconfig"), ctx.params.get("context"))
        namespace = ctx.params.get("namespace") or connection.namespace
        async with asyncio.timeout(_SECONDS), Client(connection) as client:
            return await client.list(kind, MetadataOnly, namespace=namespace)

    try:
        found = asyncio.run(ask())
    except (GpuyardError, TimeoutError):
        return []
    return [each.metadata.name for each in found if each.metadata.name.startswith(typed)]
