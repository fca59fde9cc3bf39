"""What a search's limits lead to: an estimate of latency, and a pretrained supernet's menu.

Both depend on measurements, so `config.json` keeps them for a run that is opened again.
"""

from dataclasses import replace

from ogl_ext.config.flags import Values
from ogl_ext.deploy.latency_estimate import LatencyEstimate
from ogl_ext.deploy.runtime import require_packages
from ogl_ext.engine.setup import Setup
from ogl_ext.spaces.pretrained import PretrainedSpace
from ogl_ext.spaces.pretrained.network import Menu


def confined(setup: Setup, stored: Values | None) -> Setup:
    """`stored` is the run's `config.json`, if it has one. Refuses limits that nothing meets."""
    stored, space = stored or {}, setup.space
    network = space, setup.task, setup.network_size
    if setup.settings.selection.max_latency is not None:
        fields = stored.get("latency") or setup.group.from_leader(lambda: _measure(setup))
        setup = replace(setup, latency=LatencyEstimate(*network, **fields))
    if not isinstance(space, PretrainedSpace):
        return setup
    if menu := stored.get("menu"):
        return replace(setup, space=PretrainedSpace(space.model, Menu.from_json(menu)))
    setup.limits.check()
    return replace(setup, space=space.confined_to([rung.share_used for rung in setup.ladder]))


def describe_confinement(setup: Setup) -> Values:
    described: Values = {"latency": setup.latency.to_json()} if setup.latency else {}
    if isinstance(setup.space, PretrainedSpace):
        described["menu"] = setup.space.menu.to_json()
    return described


def _measure(setup: Setup) -> Values:
    require_packages("--max-latency")
    with setup.display.progress("Timing networks", 100) as advance:
        network = setup.space, setup.task, setup.network_size
        return LatencyEstimate.measure(*network, advance).to_json()
