"""gpuyard import"""

import click

from gpuyard.config import files as documents
from gpuyard.config import writing
from gpuyard.nvidia import importer


@click.command("import")
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
def command(files: tuple[str, ...]) -> None:
    """Turn the configuration of NVIDIA's stack into policies.

    FILE holds a ClusterPolicy, NVIDIADrivers, the Helm values of the GPU Operator or of the device
    plugin, or device-plugin or mig-parted configs, bare or in ConfigMaps; - is standard input.
    Give files that refer to each other together.

    The policies go to standard output, and each setting that is not carried over to standard error.
    """
    result = importer.translate(documents.read_all(files))
    # As bytes, or Windows would redirect it into a file in its own code page.
    click.echo(writing.to_yaml(result.policies).encode(), nl=False)
    for heading, remarks in (
        ("Not carried over, because gpuyard does not need them:", result.needless),
        ("Check these, which may change what workloads get:", result.warnings),
    ):
        if remarks:
            click.echo("\n  ".join([heading, *map(str, remarks)]), err=True)
