"""What we use of our dependencies beyond their public API. CONTRIBUTING.md says why.

If one of these fails after an upgrade, the code that it names needs another look.
"""

import asyncio
import contextvars
import inspect
import json
from types import SimpleNamespace
from unittest.mock import Mock

import grpc
import pulumi
import pulumi_policy
import pytest
import yaml
from pulumi.automation import CommandError, CommandResult, PulumiCommand, Stack
from pulumi.runtime.proto.analyzer_pb2 import ConfigureAnalyzerRequest, PolicyConfig
from pulumi_policy.proxy import unknown_checking_proxy

from tpu_policies import families, server
from tpu_pools.automation import engine
from tpu_pools.kube.transport import HttpTransport
from tpu_pools.resources.outputs import resolved
from tpu_pools.resources.stack_config import stack_config
from tpu_pools.spec.deferred import UNKNOWN


def test_lightkube_turns_a_kubeconfig_into_credentials(sandbox, tmp_path):
    async def status(kubeconfig):
        transport = HttpTransport.from_kubeconfig(str(kubeconfig), None)
        try:
            return (await transport.send("GET", "/api/v1/namespaces", {}, None)).status
        finally:
            await transport.aclose()

    config = yaml.safe_load(sandbox.kubeconfig.read_text())
    config["users"][0]["user"] = {"token": sandbox.issue_token("nobody", [])}
    (tmp_path / "nobody").write_text(json.dumps(config))
    assert asyncio.run(status(sandbox.kubeconfig)) == 200
    assert asyncio.run(status(tmp_path / "nobody")) == 403


def test_the_policy_servicer_is_handed_the_whole_policy_file(monkeypatch):
    servicer = pulumi_policy.policy._PolicyAnalyzerServicer
    assert servicer.__name__ in inspect.getsource(pulumi_policy.PolicyPack)
    monkeypatch.setattr(servicer, "Configure", servicer.Configure)  # Undoes the patch below.
    server._refuse_bad_config(families.select())

    context, request = Mock(), ConfigureAnalyzerRequest(policyConfig={"spott": PolicyConfig()})
    servicer.Configure(Mock(), request, context)
    assert "spott" in context.abort.call_args.args[1]


def test_a_policys_proxy_raises_for_an_unknown_value():
    proxy = unknown_checking_proxy({"zones": [UNKNOWN], "count": 2.0})
    assert repr(server._plain(proxy)) == repr({"zones": [UNKNOWN], "count": 2})


def test_pulumi_lists_an_inline_programs_config():
    def program():
        pulumi.runtime.set_all_config({"tpu-pools:flet": "prod", "gcp:project": "acme-ml"})
        return stack_config()

    assert contextvars.copy_context().run(program) == {"flet": "prod"}


def test_an_output_can_be_awaited_whether_or_not_it_is_known():
    async def read():
        outputs = [pulumi.Output.from_input(each) for each in ("a", pulumi.UNKNOWN)]
        return await resolved({"zones": outputs})

    assert asyncio.run(read()) == {"zones": ["a", UNKNOWN]}


def test_pulumi_logs_through_the_engine_stub(monkeypatch):
    send = Mock(side_effect=grpc.RpcError)
    settings = SimpleNamespace(engine=SimpleNamespace(Log=send))
    monkeypatch.setattr(pulumi.runtime.settings, "SETTINGS", settings)
    engine._ignore_log_failures()
    pulumi.log.warn("to an engine that has gone")
    send.assert_called_once()


def test_the_automation_api_runs_only_our_command_and_reads_its_events_to_the_end(
    sandbox, tmp_path, monkeypatch
):
    commands, events = [], []

    def run(self, args, *_, **__):
        commands.append(args)
        if args[0] == "preview":
            raise CommandError(CommandResult("", "the stack is currently locked", 255))
        return CommandResult("[]", "", 0)

    (tmp_path / "Pulumi.yaml").write_text("name: scratch\nruntime: python\n")
    workspace = engine._Workspace(str(tmp_path), pulumi_command=engine._Command())
    monkeypatch.setattr(PulumiCommand, "run", run)
    stack = Stack.select("test", workspace)
    with pytest.raises(CommandError):
        stack.preview(on_event=events.append)
    assert stack.outputs() == {}
    assert [words[0] for words in commands] == ["preview"]
    assert "self.outputs()" in inspect.getsource(Stack.up)
    assert events[-1].cancel_event
