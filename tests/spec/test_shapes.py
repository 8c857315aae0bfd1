import pytest

from tpu_pools.spec.catalogue import GENERATIONS
from tpu_pools.spec.shapes import resolve_shape, topologies


@pytest.mark.parametrize(
    ("name", "machine_type", "topology", "hosts"),
    [
        ("v4-8", "ct4p-hightpu-4t", "2x2x1", 1),
        ("v4-1536", "ct4p-hightpu-4t", "8x8x12", 192),
        ("v5litepod-1", "ct5lp-hightpu-1t", "1x1", 1),
        ("v5litepod-8", "ct5lp-hightpu-4t", "2x4", 2),
        ("v5e-16", "ct5lp-hightpu-4t", "4x4", 4),
        ("v5p-16", "ct5p-hightpu-4t", "2x2x2", 2),
        ("v5p-64", "ct5p-hightpu-4t", "2x4x4", 8),
        ("V5P-128", "ct5p-hightpu-4t", "4x4x4", 16),
        ("v5p-1920", "ct5p-hightpu-4t", "4x12x20", 240),
        ("v5p-4608", "ct5p-hightpu-4t", "12x12x16", 576),
        ("v5p-7808", "ct5p-hightpu-4t", "4x4x244", 976),
        ("v5p-12288", "ct5p-hightpu-4t", "16x16x24", 1536),
        ("v6e-4", "ct6e-standard-4t", "2x2", 1),
        ("v6e-4X4", "ct6e-standard-4t", "4x4", 4),
        ("v6e-256", "ct6e-standard-4t", "16x16", 64),
        ("tpu7x-8", "tpu7x-standard-4t", "2x2x1", 1),
        ("7x-128", "tpu7x-standard-4t", "4x4x4", 16),
        ("tpu7x-8192", "tpu7x-standard-4t", "16x16x16", 1024),
    ],
)
def test_a_name_gives_machine_type_topology_and_hosts(name, machine_type, topology, hosts):
    shape = resolve_shape(name)
    assert (shape.machine_type, shape.topology, shape.hosts) == (machine_type, topology, hosts)
    assert shape.multi_host == (hosts > 1)


def test_every_consistent_mix_is_the_same_shape():
    mixes = [
        ("v6e", "4x4", None),
        ("tpu-v6e-slice", "4 x 4", None),
        (None, "4X4", "CT6E-standard-4t"),
        ("v6e-16", "4x4", "ct6e-standard-4t"),
    ]
    assert {resolve_shape(*mix) for mix in mixes} == {resolve_shape("v6e-16")}


def test_2x4_is_one_host_or_two_by_machine_type():
    assert resolve_shape("v6e", "2x4", "ct6e-standard-8t").hosts == 1
    assert resolve_shape("v6e", "2x4", "ct6e-standard-4t").hosts == 2
    assert resolve_shape(machine_type="ct6e-standard-8t").topology == "2x4"


def test_every_topology_resolves_within_a_pools_node_limit():
    for generation in GENERATIONS.values():
        for sides in topologies(generation):
            shape = resolve_shape(generation.name, "x".join(map(str, sides)))
            assert shape.hosts * shape.chips_per_host == shape.chips
            assert shape.hosts <= 2000


@pytest.mark.parametrize(
    ("parts", "fix"),
    [
        ((), "Name a slice"),
        (("h100",), "write a generation"),
        (("",), "write a generation"),
        (("v6e",), "add a topology"),
        (("v5p-4",), "counts cores.*v5p-8"),
        (("v5p-100",), "v5p-64 and v5p-128"),
        (("v6e-0",), "nearest"),
        (("v6e-8-1",), "-8t"),
        (("v4-8192",), "no agreed topology"),
        (("ct6e-standard-4t",), "write machineType"),
        (("v6e-16", "4x8"), "32 chips.*has 16"),
        (("v5p-4x8x8", "4x4x16"), "does not fit"),
        (("v6e", "8x4"), "GKE spells it 4x8"),
        (("v6e", "4x4x4"), "use one of 1x1"),
        (("v5p", "4x4"), "multiples of 4"),
        (("v5p", "16x16x32"), "8,000 chips"),
        (("v6e", "four"), "not a topology"),
        (("v6e-16", None, "ct6e-standard-8t"), "use ct6e-standard-4t"),
        (("v6e-16", None, "ct5p-hightpu-4t"), "not a v6e machine"),
        ((None, None, "ct6e-standart-4t"), "did you mean ct6e-standard-4t"),
    ],
)
def test_a_wrong_shape_is_refused_with_the_fix(parts, fix):
    with pytest.raises(ValueError, match=fix):
        resolve_shape(*parts)


@pytest.mark.parametrize(
    ("parts", "found"),
    [
        (("ironwood-128",), ("tpu7x-standard-4t", "4x4x4", "tpu7x")),
        (("trillium", "4x4"), ("ct6e-standard-4t", "4x4", "tpu-v6e-slice")),
        (("tpu7x-128", None, "tpu7x-ultranet-4t"), ("tpu7x-ultranet-4t", "4x4x4", "tpu7x")),
        ((None, None, "ct5l-hightpu-1t"), ("ct5l-hightpu-1t", "1x1", "tpu-v5-lite-device")),
        (("tpu-v5-lite-device", "2x4"), ("ct5l-hightpu-8t", "2x4", "tpu-v5-lite-device")),
    ],
)
def test_the_other_names_and_machines_that_gke_has(parts, found):
    shape = resolve_shape(*parts)
    assert (shape.machine_type, shape.topology, shape.gke_accelerator) == found


@pytest.mark.parametrize(
    "parts", [("v5e-16", None, "ct5l-hightpu-4t"), ("tpu7x-2", None, "tpu7x-ultranet-4t")]
)
def test_such_a_machine_forms_only_its_own_slices(parts):
    with pytest.raises(ValueError, match="cannot form a"):
        resolve_shape(*parts)
