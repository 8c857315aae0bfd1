"""The inverse of `resolve_shape`."""

from contextlib import suppress

from tpu_pools.spec.shapes import Shape, resolve_shape


def shape_keys(shape: Shape) -> dict[str, str]:
    """The fewest keys of a set that name this shape."""
    with suppress(ValueError):
        if resolve_shape(shape.name) == shape:
            return {"accelerator": shape.name}
    if resolve_shape(shape.generation, shape.topology) == shape:
        return {"accelerator": shape.generation, "topology": shape.topology}
    if shape.multi_host:
        return {"machineType": shape.machine_type, "topology": shape.topology}
    return {"accelerator": shape.name, "machineType": shape.machine_type}
