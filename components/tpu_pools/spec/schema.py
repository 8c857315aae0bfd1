"""The JSON Schema of a stack file, generated from the specs.

It is for editors: it knows keys and kinds of value. Only the specs judge how values fit together.
"""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from tpu_pools.spec.capacity import CAPACITY_TYPES
from tpu_pools.spec.fields import STRING, SWITCH
from tpu_pools.spec.model import Spec
from tpu_pools.spec.names import CONFIG_PREFIX
from tpu_pools.spec.scaling import BUILT_IN


class _Generator(GenerateJsonSchema):
    """Leaves out nulls and fields' titles."""

    def nullable_schema(self, schema: Any) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])

    def default_schema(self, schema: Any) -> JsonSchemaValue:
        inner = self.generate_inner(schema["schema"])
        default = schema.get("default")
        return {**inner, "default": default} if isinstance(default, str | int | float) else inner

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def stack_file_schema(config: type[Spec]) -> dict[str, Any]:
    root = config.model_json_schema(schema_generator=_Generator)
    _add_short_forms(root["properties"], root["$defs"])
    return {
        "$schema": _Generator.schema_dialect,
        "title": "A Pulumi stack file for tpu-pools",
        "type": "object",
        "properties": {
            "config": {
                "type": "object",
                "properties": {
                    CONFIG_PREFIX + key: item for key, item in root["properties"].items()
                },
                "required": [CONFIG_PREFIX + key for key in root["required"]],
                # Other packages' keys are free; ours must be known.
                "patternProperties": {f"^(?!{CONFIG_PREFIX})": True},
                "additionalProperties": False,
            }
        },
        "$defs": root["$defs"],
    }


def _add_short_forms(keys: dict[str, Any], specs: dict[str, Any]) -> None:
    """Add the forms that readers take besides a spec's own mapping."""
    set_keys = specs["PoolSet"]["properties"]
    entry = {"anyOf": [{"enum": list(CAPACITY_TYPES[:-1])}, {"$ref": "#/$defs/Capacity"}]}
    _replace(set_keys["capacity"], entry, {"type": "array", "items": entry, "minItems": 1})
    _replace(set_keys["scaling"], *map(_policy, BUILT_IN), _OWN_POLICY)
    del specs["ScalingPolicy"]
    _replace(keys["cluster"], {"$ref": keys["cluster"]["$ref"]}, STRING | {"pattern": "/.+/"})
    for part in specs["FoundationSpec"]["properties"].values():
        _replace(part, SWITCH, {"$ref": part["$ref"]})


def _replace(field: dict[str, Any], *forms: dict[str, Any]) -> None:
    for key in field.keys() - {"description"}:
        del field[key]
    field["anyOf"] = list(forms)


def _policy(name: str) -> dict[str, Any]:
    schema = BUILT_IN[name].model_json_schema(schema_generator=_Generator)
    schema["properties"] = {"policy": {"const": name}, **schema["properties"]}
    del schema["$defs"]  # The root has them.
    schema["required"] = ["policy", *schema["required"]]
    return schema


_OWN_POLICY = {
    "description": "A policy of your own, by its entry point's name.",
    "type": "object",
    "properties": {"policy": {"type": "string", "not": {"enum": list(BUILT_IN)}}},
    "required": ["policy"],
}
