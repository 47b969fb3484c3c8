"""`gpuyard why`: explains why a pod has no GPU, and what to do about it."""

from pathlib import Path

import click
import msgspec

from gpuyard.cli import cluster, completion
from gpuyard.cli.render.lines import show, wrapped
from gpuyard.cli.render.output import output_option, print_json
from gpuyard.diagnose.why import why
from gpuyard.kube import kubeconfig as kubeconfigs
from gpuyard.kube.client import Client


@click.command("why")
@click.argument("pod", shell_complete=completion.pods)
@click.option(
    "-n", "--namespace", metavar="NAME", help="The pod's namespace.  [default: the context's]"
)
@cluster.options
@output_option
def command(
    pod: str, namespace: str | None, kubeconfig: Path | None, context: str | None, output: str
) -> None:
    """Say why a pod has no GPU, and what to do about it. Exits with 1 if something is wrong.

    POD is a name, or NAMESPACE/NAME as `gpuyard status` prints it.
    """
    connection = kubeconfigs.load(kubeconfig, context)
    prefix, _, name = pod.rpartition("/")
    # `kubectl get -o name` prints pod/NAME.
    place = namespace or (prefix if prefix not in ("", "pod", "pods") else connection.namespace)
    answer = cluster.run(Client(connection), lambda client: why(client, place, name))
    if output == "json":
        print_json({"pod": f"{place}/{name}", "ok": answer.ok, **msgspec.structs.asdict(answer)})
    else:
        fix = wrapped(f"Fix: {answer.fix}", style="bold") if answer.fix else ()
        show([*wrapped(f"{place}/{name}: {answer.cause}"), *fix])
    raise SystemExit(0 if answer.ok else 1)
