"""`tpu-pools demo`."""

import os

from tpu_pools.cli.sandbox import PORT
from tpu_pools.cli.signals import interruptible


def demo() -> None:
    """Bring up, resize and destroy a fleet with real Pulumi, on a local cloud.

    Needs no account and costs nothing. Each claim is checked against the emulator; a false one
    exits 1.
    """
    from tpu_pools.cli.demo.story import Story
    from tpu_pools.cli.demo.terminal import Terminal
    from tpu_pools.cli.scaffold import project_files, write_project
    from tpu_sandbox import Sandbox, Timings

    # A stray TPU_POOLS_FORCE or PULUMI_STACK would change the story.
    for name in [name for name in os.environ if name.startswith(("TPU_POOLS_", "PULUMI_"))]:
        del os.environ[name]
    print("Starting a local cloud: an emulated GKE, and a real Kubernetes control plane.")
    print("Nothing here reaches Google or costs money.", flush=True)
    with interruptible(), Sandbox(timings=Timings(create=1, delete=0.5)) as cloud:
        os.environ.update(cloud.env)
        project, url = cloud.directory / "demo", cloud.cluster["gkeApiEndpoint"]
        files = project_files("demo").items()
        write_project(project, {k: v.replace(f"http://127.0.0.1:{PORT}", url) for k, v in files})
        Story(Terminal(project), cloud).play()
