"""The least that a Pulumi program with a dynamic resource can cost."""

from typing import Any

from pulumi import dynamic


class Provider(dynamic.ResourceProvider):
    serialize_as_secret_always = False

    def create(self, props: dict[str, Any]) -> dynamic.CreateResult:
        return dynamic.CreateResult("one", props)


class Trivial(dynamic.Resource):
    pass


Trivial(Provider(), "one", {})
