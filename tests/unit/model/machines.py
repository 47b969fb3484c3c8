"""Hardware as values, for tests of the pure model."""

from msgspec.structs import replace

from gpuyard.api.mig import MigConfig
from gpuyard.model import catalog
from gpuyard.model.hardware import Driver, Hardware
from gpuyard.model.policy import read_policy
from gpuyard.planner.mig.changes import after, plan


def machine(*cards):
    """Each card is a model, or a model and its slices by name."""
    built = []
    for index, each in enumerate(cards):
        model, slices = (each, None) if isinstance(each, str) else each
        card = catalog.card(model, index)
        if slices is not None:
            card = replace(
                card, gpu=after(card.gpu, plan(card.gpu, MigConfig(mig=True, slices=slices)))
            )
        built.append(card)
    return Hardware(cards=tuple(built), driver=Driver("550.54.15", (12, 4), "/"))


def policy(name="p", generation=1, **spec):
    return read_policy(name, generation, spec)
