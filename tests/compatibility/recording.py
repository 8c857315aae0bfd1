"""A fleet's stored state as files, with the emulator's address and the time of day factored out."""

import gzip
import json
import time
from base64 import b64decode, b64encode
from datetime import datetime, timedelta
from pathlib import Path

from tests.support.fleet import ASKS, LEASES
from tests.support.specs import FLEET
from tpu_pools.kube.formats import KINDS

HERE = Path(__file__).parent
NAMESPACE = f"tpu-pools-{FLEET}"
COLLECTIONS = {
    "configmaps": f"/api/v1/namespaces/{NAMESPACE}/configmaps",
    "leases": LEASES,
    "asks": ASKS,
}
HOLDER = "trainer"
FORMER = "former"
"""A holder and a team that only the archive knows, from format 2 on."""

_EMULATOR = "EMULATOR_URL"
_YEAR = 365 * 24 * 3600


def newest_format():
    """A recording is named after the highest format of any kind of object in it."""
    return max(kind.NEWEST_FORMAT for kind in KINDS)


def write(folder, name, content, sandbox):
    text = json.dumps(content, indent=2).replace(sandbox.cluster["gkeApiEndpoint"], _EMULATOR)
    (folder / f"{name}.json").write_text(text + "\n")


def read(folder, name, sandbox):
    text = (folder / f"{name}.json").read_text()
    return json.loads(text.replace(_EMULATOR, sandbox.cluster["gkeApiEndpoint"]))


def restore(folder, project):
    """Put the fleet into the sandbox and the stack, as if it had been recorded just now."""
    sandbox = project.sandbox
    about = read(folder, "about", sandbox)
    then, now = about["time"], time.time()
    for pool in read(folder, "pools", sandbox):
        sandbox.gke.add_pool(pool)
    recorded = {name: it for name, it in COLLECTIONS.items() if (folder / f"{name}.json").exists()}
    for namespace in {path.split("/")[-2] for path in recorded.values()}:
        sandbox.kube.create("/api/v1/namespaces", {"metadata": {"name": namespace}})
    for name, path in recorded.items():
        for stored in read(folder, name, sandbox):
            sandbox.kube.create(path, _moved(stored, then, now))

    config = about["config"]
    project.declare(config.pop("sets"), **config)
    state = project.directory / "state.json"
    state.write_text(json.dumps(read(folder, "stack", sandbox)))
    project.pulumi("stack", "import", "--file", str(state))


def _moved(stored, then, now):
    """Knows no field of ours, so that it serves every format: a number near `then` is a time."""

    def number(text):
        value = float(text)
        return value + now - then if abs(value - then) < _YEAR else value

    for documents in (stored.get("data", {}), stored["metadata"].get("annotations", {})):
        for key, text in ((key, it) for key, it in documents.items() if it.startswith("{")):
            documents[key] = json.dumps(json.loads(text, parse_float=number))
    if stored["metadata"]["name"] == "ledger":
        for key, packed in stored["binaryData"].items():
            ledger = json.loads(gzip.decompress(b64decode(packed)), parse_float=number)
            stored["binaryData"][key] = b64encode(
                gzip.compress(json.dumps(ledger).encode())
            ).decode()
    if renewed := stored.get("spec", {}).get("renewTime"):
        moved = datetime.fromisoformat(renewed) + timedelta(seconds=now - then)
        stored["spec"]["renewTime"] = moved.isoformat(timespec="microseconds")
    return stored
