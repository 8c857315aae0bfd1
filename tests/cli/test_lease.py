import json
import signal
import subprocess

import psutil
import pytest

from tests.support import specs
from tests.support.command import naming, run, started
from tests.support.fleet import ASKS
from tests.support.waiting import eventually

POOLS = [specs.name("a", 0), specs.name("a", 1)]
LOOP = "while :; do sleep 0.1; done"


@pytest.fixture(autouse=True)
def _two_pools(fleet):
    fleet.up({"a": specs.fixed(2, leaseOnly=True)})


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log"


@pytest.fixture
def leased(sandbox, log):
    def leased(script, *options):
        words = ("lease", "run", "a", "--holder", "job", *options, *naming(sandbox))
        return started(*words, "--", "sh", "-c", script, log=log)

    return leased


def holders(fleet):
    return [lease["holder"] for lease in fleet.leases().values() if lease["holder"]]


def test_the_command_gets_what_lands_a_pod_and_gives_its_status(fleet, sandbox, leased, tmp_path):
    done, saved = tmp_path / "done", tmp_path / "env"
    script = f"env > {saved}.new; mv {saved}.new {saved}; until test -e {done}; do sleep 0.1; done"
    with leased(f"{script}; exit 7", "--slices", "2") as process:
        eventually(saved.exists)
        env = dict(line.partition("=")[::2] for line in saved.read_text().splitlines())
        assert env["TPU_POOLS_POOLS"] == ",".join(POOLS)
        tolerations = json.loads(env["TPU_POOLS_TOLERATIONS"])
        for aim in ("affinity", "node_selector"):
            value = json.loads(env[f"TPU_POOLS_NODE_{aim.removeprefix('node_').upper()}"])
            sandbox.kube.run_pod(aim[:4], tolerations=tolerations, **{aim: value})
        done.touch()
        assert process.wait(60) == 7
    assert holders(fleet) == []


def test_a_command_that_cannot_start_leaves_no_lease(fleet, sandbox, tmp_path):
    assert run("lease", "run", "a", *naming(sandbox), "--", "no-such-program").status == 2
    broken = tmp_path / "broken"
    broken.write_text("#!/no/such/shell\n")
    broken.chmod(0o755)
    status, _, err = run("lease", "run", "a", *naming(sandbox), "--", broken)
    assert (status, holders(fleet)) == (1, [])
    assert "cannot run" in err


def test_signals_reach_the_command_and_the_lease_is_released(fleet, leased, log):
    with leased(f"trap 'echo poked' USR2; echo ready; {LOOP}") as process:
        eventually(lambda: "ready" in log.read_text())
        process.send_signal(signal.SIGUSR2)
        eventually(lambda: "poked" in log.read_text())
        assert holders(fleet) == ["job"]
        process.terminate()
        assert process.wait(60) == 128 + signal.SIGTERM
    assert holders(fleet) == []


def test_a_wait_is_listed_and_a_signal_ends_it(fleet, sandbox, leased, log):
    def listed():
        leases = json.loads(run("lease", "list", "--json", *naming(sandbox)).out)
        return [(lease["holder"], lease["state"], lease["pools"]) for lease in leases]

    fleet.client().acquire("a", holder="[/x]", slices=2)
    with leased("echo ran") as process:
        eventually(lambda: listed() == [("[/x]", "held", POOLS), ("job", "waiting", [])])
        process.terminate()
        assert process.wait(60) == 128 + signal.SIGTERM
    assert "ran" not in log.read_text()
    assert listed() == [("[/x]", "held", POOLS)]
    assert "[/x]" in run("lease", "list", *naming(sandbox)).out
    assert run("lease", "run", "a", "--timeout", "0.2s", *naming(sandbox), "--", "true").status == 1


def test_a_lost_lease_stops_even_a_stubborn_grandchild(sandbox, leased, log):
    script = f"sh -c 'trap \"\" TERM; echo $$; {LOOP}' & wait"
    with leased(script, "--grace", "0.3s") as process:
        pid = eventually(lambda: next(filter(str.isdigit, log.read_text().split()), None))
        grandchild = psutil.Process(int(pid))
        assert (
            run("lease", "release", "a", "job", *naming(sandbox)).out == f"Released {POOLS[0]}.\n"
        )
        assert process.wait(60) == 1
    eventually(lambda: not grandchild.is_running() or grandchild.status() == psutil.STATUS_ZOMBIE)
    assert "the lease was lost, so sh was stopped" in log.read_text()
    assert run("lease", "release", "a", "job", *naming(sandbox)).status == 1


def test_a_command_can_choose_to_be_told_instead(fleet, leased, log):
    script = f"trap 'cat $TPU_POOLS_TROUBLE_FILE; exit 5' USR1; echo ready; {LOOP}"
    with leased(script, "--on-lost", "signal") as process:
        eventually(lambda: "ready" in log.read_text())
        fleet.client().release("a", holder="job")
        assert process.wait(60) == 5
    assert json.dumps({POOLS[0]: "the lease expired or was released"}) in log.read_text()


def test_the_command_outlives_a_restart_of_the_api_server(fleet, sandbox, leased, log):
    def renewed():
        return sandbox.kube.list(ASKS)[0]["spec"]["renewTime"]

    with leased(f"echo ready; {LOOP}", "--duration", "2s") as process:
        eventually(lambda: "ready" in log.read_text())
        with sandbox.kube.restarting():
            eventually(lambda: "cannot renew" in log.read_text())
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(2.5)
        before = renewed()
        eventually(lambda: renewed() != before)
        assert (process.poll(), holders(fleet)) == (None, ["job"])
        process.terminate()
        assert process.wait(60) == 128 + signal.SIGTERM
    assert holders(fleet) == []
