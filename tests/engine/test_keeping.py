"""Nothing that the real engine does, short of a destroy, deletes a pool or loses the fleet."""

from tests.support.specs import fixed, name, names

OWNER, BATCH = "**:Owner::*", "**:Batch::*"
PROGRAM = """
import pulumi
from tpu_pools import TpuFleet

def eager(resource):
    opts = pulumi.ResourceOptions(delete_before_replace=True)
    return pulumi.ResourceTransformationResult(resource.props, resource.opts.merge(opts))

config = pulumi.Config()
TpuFleet(
    {name!r},
    fleet=config.get("fleet"),
    opts=pulumi.ResourceOptions({options}),
    **{{key: config.get_object(key) for key in ("cluster", "sets", "limits")}},
)
"""


def write_program(project, name, options=""):
    (project.directory / "__main__.py").write_text(PROGRAM.format(name=name, options=options))


def test_a_fleet_outlives_replacements_and_a_rename_and_is_then_destroyed(project, fleet):
    write_program(project, "first")
    project.declare({"a": fixed(1)}).up()
    project.up("--target-replace", OWNER)
    project.up("--replace", OWNER)
    project.up("--refresh", "--replace", "**")
    project.up("--target", BATCH)

    state = project.directory / "state.json"
    project.pulumi("stack", "export", "--file", state)
    project.pulumi("stack", "import", "--file", state)
    write_program(project, "second", "transformations=[eager]")
    project.up()
    assert "still declares" in project.up("--replace", OWNER, ok=False)
    assert [write.pool for write in fleet.sandbox.gke.writes()] == [name("a", 0)]

    project.declare({"a": fixed(2)}).up()
    assert fleet.pools() == names("a", 0, 1)
    project.destroy()
    assert (fleet.pools(), fleet.config_maps()) == (set(), {"ledger"})
