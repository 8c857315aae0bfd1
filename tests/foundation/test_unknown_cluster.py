"""A fleet on a cluster that the same program creates, under the real engine."""

from tests.support import specs

PROGRAM = """
import pulumi
from pulumi import dynamic
from tpu_pools import TpuFleet


class Naming(dynamic.ResourceProvider):
    def create(self, props):
        return dynamic.CreateResult("cluster", {{"name": "training"}})


class Cluster(dynamic.Resource):
    pass


gke = Cluster(Naming(), "cluster", {{"name": None}})
fleet = TpuFleet("test", cluster={cluster} | {{"name": gke.name}}, sets={sets}, limits={limits})
pulumi.export("selector", fleet.sets["a"].node_selector)
"""


def test_an_unknown_cluster_name_previews_cleanly_and_calls_nothing(sandbox, fleet, project):
    sets = {"a": specs.fixed(1)}
    program = PROGRAM.format(cluster=sandbox.cluster, sets=sets, limits=specs.QUICK)
    (project.directory / "__main__.py").write_text(program)

    output = project.preview()
    assert "The plan is unknown until" in output
    assert "tpu-v6e-slice" in output
    assert "warning" not in output
    # Kubernetes' address comes from GKE, so it cannot have been called either.
    assert sandbox.gke.requests == []

    project.up()
    assert fleet.pools("RUNNING") == specs.names("a", 0)
