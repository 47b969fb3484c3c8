"""gpuyard apply"""

import asyncio
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import msgspec

from gpuyard.cli import cluster
from gpuyard.cli.output import output_option, print_json
from gpuyard.compat import documents, policies
from gpuyard.compat.preview import Effect, Preview, preview
from gpuyard.errors import GpuyardError
from gpuyard.kube.client import Client
from gpuyard.kube.errors import KubeError

_MOST_NAMES = 5


@click.command("apply")
@click.option(
    "-f",
    "--filename",
    "files",
    metavar="FILE",
    multiple=True,
    required=True,
    help="A file of GpuPolicies or GpuPools, or - for standard input. More may follow.",
)
@click.argument("more", metavar="[FILE]...", nargs=-1)
@click.option("--dry-run", is_flag=True, help="Show the effect and change nothing.")
@output_option
@cluster.options
def command(
    files: tuple[str, ...],
    more: tuple[str, ...],
    dry_run: bool,
    output: str,
    kubeconfig: Path | None,
    context: str | None,
) -> None:
    """Check files of policies and pools, show their effect on each node, and apply them.

    Nothing is applied if a file has a mistake, or the API server or a node would refuse.
    """
    manifests = policies.manifests(documents.read_all([*files, *more]))
    asyncio.run(_apply(cluster.client(kubeconfig, context), manifests, dry_run, output == "json"))


async def _apply(
    client: Client, manifests: list[dict[str, Any]], dry_run: bool, as_json: bool
) -> None:
    applied: list[str] = []
    async with client:
        found = await preview(client, manifests)
        if not as_json:
            click.echo("\n".join(_lines(found)))
        try:
            if refusing := [node for each in found.effects if each.refusal for node in each.nodes]:
                raise GpuyardError(
                    f"Nothing was applied, because {_names(refusing)} would refuse it.",
                    "Correct the policy, or narrow its nodeSelector.",
                )
            for each in [] if dry_run else _in_order(manifests):
                await client.apply(each)
                applied.append(each["metadata"]["name"])
        except KubeError as error:
            done = f"Applied so far: {', '.join(applied) or 'nothing'}. It is safe to repeat."
            raise GpuyardError(error.message, f"{error.next_step} {done}") from error
        finally:
            if as_json:
                print_json({**msgspec.structs.asdict(found), "applied": applied})
    if not as_json:
        done = "Applied." + " `kubectl get gpupolicies` shows the nodes taking it up." * bool(
            found.policies
        )
        click.echo(f"\n{'Dry run: nothing was applied.' if dry_run else done}")


def _in_order(manifests: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Winners first, or a node would start on a policy that is about to lose it.

    Pools come last, or they would buy by the old policies.
    """
    return sorted(
        manifests,
        key=lambda m: (
            m["kind"] == "GpuPool",
            -m["spec"].get("priority", 0),
            m["metadata"]["name"],
        ),
    )


def _lines(found: Preview) -> Iterator[str]:
    for kind, changes in (("GpuPolicy", found.policies), ("GpuPool", found.pools)):
        for change in changes:
            yield f"{kind} {change.name}: {change.action}"
            yield from (f"  note: {note}" for note in change.notes)
    for effect in found.effects:
        yield f"\n{_names(list(effect.nodes))}"
        yield from (f"  {line}" for line in _effect_lines(effect))


def _effect_lines(effect: Effect) -> Iterator[str]:
    before, after = effect.before, effect.after
    yield _row("policy", before.policy or "none", after.policy or "none")
    if before.layout or after.layout:
        yield _row("layout", before.layout or "as found", after.layout or "as found")
    if effect.refusal:
        yield f"refused: {effect.refusal}"
    else:
        for name in sorted(before.resources | after.resources):
            yield _row(name, before.resources.get(name, 0), after.resources.get(name, 0))
    yield from (f"note: {note}" for note in effect.notes)


def _row(what: str, before: object, after: object) -> str:
    return f"{what}: {before}" if before == after else f"{what}: {before} -> {after}"


def _names(nodes: list[str]) -> str:
    rest = len(nodes) - _MOST_NAMES
    return ", ".join(nodes[:_MOST_NAMES]) + (f" and {rest} more" if rest > 0 else "")
