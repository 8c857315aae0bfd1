"""Running a program under Pulumi's mocks, and applying what it declared to the sandbox."""

import asyncio
import json
from dataclasses import dataclass

import pulumi
from pulumi.runtime import mocks, rpc
from pulumi.runtime.stack import wait_for_rpcs

from tpu_pools import TpuFleet
from tpu_pools.resources.props import plain

OWNER, BATCH = (f"pulumi-python:dynamic/tpu-pools:{name}" for name in ("Owner", "Batch"))
PROVIDER = "pulumi:providers:kubernetes"


@dataclass
class Declared:
    urn: str
    type: str
    inputs: dict
    request: object


class Program(list):
    """Its custom resources, in the order of their registration."""

    def all(self, type_ending):
        return [each for each in self if each.type.endswith(type_ending)]

    def one(self, type_ending):
        (only,) = self.all(type_ending)
        return only

    def manifests(self):
        return [each.inputs for each in self if each.type.startswith("kubernetes:")]

    def needs(self, resource):
        """The URNs of all that must be created before the resource, and deleted after it."""
        direct = [each for each in self if each.urn in resource.request.dependencies]
        return {urn for each in direct for urn in (each.urn, *self.needs(each))}

    def apply(self, sandbox):
        for manifest in self.manifests():
            sandbox.kube.apply(manifest)


class _Providers(mocks.Mocks):
    def __init__(self, first_preview):
        self._first_preview = first_preview

    def new_resource(self, args):
        if self._first_preview:
            return "", args.inputs
        inputs, outputs = args.inputs, {}
        if args.typ.endswith(":Account"):
            email = f"{inputs['accountId']}@{inputs['project']}.iam.gserviceaccount.com"
            path = f"projects/{inputs['project']}/serviceAccounts/{email}"
            outputs = {"member": f"serviceAccount:{email}", "name": path}
        elif args.typ.endswith(":IAMCustomRole"):
            outputs = {"name": f"projects/{inputs['project']}/roles/{inputs['roleId']}"}
        elif args.typ in (OWNER, BATCH):
            outputs = {"token": "token"} if args.typ == OWNER else {"sets": {}}
        return f"{args.name}-id", inputs | outputs

    def call(self, args):
        assert args.token.endswith(":getDefaultServiceAccount")
        return {"name": f"projects/{args.args['project']}/serviceAccounts/compute"}


class _Monitor(mocks.MockMonitor):
    def __init__(self, providers):
        super().__init__(providers)
        self.program = Program()

    def RegisterResource(self, request):  # noqa: N802
        reply = super().RegisterResource(request)
        if request.custom:
            inputs = plain(rpc.deserialize_properties(request.object, keep_unknowns=True))
            self.program.append(Declared(reply.urn, request.type, inputs, request))
        return reply


def run(program, *, first_preview=False):
    """Pulumi's settings are context variables, so they end with the task."""

    async def main():
        providers = _Providers(first_preview)
        monitor = _Monitor(providers)
        pulumi.runtime.reset_options()  # Or a failed run leaves its tasks to the next.
        pulumi.runtime.set_mocks(providers, preview=first_preview, monitor=monitor)
        program()
        await wait_for_rpcs()
        return monitor.program

    return asyncio.run(main())


def declare(config, **how):
    """The shipped program, on a stack with these keys."""

    def program():
        texts = {k: json.dumps(v) if isinstance(v, dict) else str(v) for k, v in config.items()}
        pulumi.runtime.set_all_config({f"tpu-pools:{key}": text for key, text in texts.items()})
        TpuFleet.from_config()

    return run(program, **how)
