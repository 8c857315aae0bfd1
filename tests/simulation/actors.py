"""Everyone who acts on a simulated fleet, all at once."""

import asyncio
import itertools
from contextlib import suppress

from tests.simulation.process import Process
from tests.simulation.referee import EPOCH
from tests.simulation.scenario import LIMITS, Declarations, Weather
from tests.simulation.virtual_time import now
from tpu_pools import AsyncFleetClient, Elastic, TpuPoolsError
from tpu_pools.client.autoscale import Autoscaler
from tpu_pools.model.plan import Options
from tpu_pools.model.stored.answer import Answer, HeldSlice
from tpu_pools.model.stored.ask_lease import AskLease
from tpu_pools.provisioner import lifecycle
from tpu_pools.provisioner.converge import Run

TOKEN = "the-stack"
_EVENTS = [
    *("stock", "fail", "spoil", "busy", "outage", "others"),
    *("preempt", "restore", "break", "remove", "unlease"),
    *("partition", "webhook", "compact", "hang", "remake"),
]


class Actors:
    def __init__(self, world, dice, shares_pools=False):
        self.world, self.dice = world, dice
        self.weather = Weather()
        self.declarations = Declarations(dice, world.sharing, shares_pools)
        self.reservation = dice.choice([40, 64, 64])
        """Its chips, which may be fewer than the fleet's budget."""
        self.autoscalers = dice.choice([0, 1, 1, 2, 2])
        self.autoscalers = max(self.autoscalers, world.sharing.is_on)
        self.schedulers, self.resizing = 1, 0.2
        self.forgers = dice.choice([0, 0, 1])
        self.job_role = dice.choice([0, 0.5, 1])
        """The share of holders that have only the job role, if there is an autoscaler."""
        self.events = _EVENTS + ["add", "add"] * shares_pools
        self.acts = ["grow", "shrink", "shrink", "unpin", "request", "replace", "force", "drain"]
        if dice.random() < 0.3:
            self.events += ["rollback", "rollback", "wipe"] * 2
        if dice.random() < 0.3:
            self.acts += ["freeze", "freeze", "thaw"]
        self.acting = True
        self.wanted, self.jobs_have_pods = "aab", dice.random() < 0.4
        self.is_scrambling, self.long_job = False, 12
        self._serial = itertools.count()
        self._running = []

    def set_weather(self, weather):
        """For the processes that are running, too."""
        vars(self.weather).update(vars(weather))
        self.world.gke.throttle(weather.throttled)
        self.world.gke.lose_replies(weather.lost)

    def process(self, role):
        is_job = role == "forger" or (
            role == "holder"
            and self.acting
            and self.dice.random() < self.job_role * self.autoscalers
        )
        return Process(f"{role}{next(self._serial)}", self.world, self.weather, self.dice, is_job)

    def pulumi_run(self, process, spec, timeout, force=()):
        process.may_force(force)
        options = Options(force=frozenset(force), adopt=True)
        return Run(process.provisioner, spec.limits, timeout, options)

    def wind_down(self):
        self.acting = False
        for autoscaler in self._running:
            autoscaler.stop()

    async def operator(self):
        """One Pulumi command at a time, as the stack's lock has it."""
        while self.acting:
            spec = self.declarations.spec()
            process, dice = self.process("pulumi"), self.dice
            force = [dice.choice(["a", "b", *self.world.ours()])] if dice.random() < 0.1 else []
            run = self.pulumi_run(process, spec, dice.choice([5, 15]), force)
            destroys = now() > 10 and dice.random() < 0.08
            self.world.log(f"{process.name} {'destroys' if destroys else spec.to_wire()} {force}")
            command = lifecycle.destroy(run, TOKEN) if destroys else lifecycle.up(run, spec, TOKEN)
            await self._live(process, command)
            await self._about(3)
            self.declarations.change()

    async def autoscaler(self):
        def on_error(error):
            if not isinstance(error, TpuPoolsError):
                self.world.violated(f"a round raised {error!r}")

        while self.acting:
            process = self.process("autoscaler")
            self._running.append(Autoscaler(process.provisioner, on_error=on_error))
            await self._live(process, self._running[-1].run())

    async def script(self):
        """Sizes sets through pins and requests, and now and then sees to a single pool."""

        async def act(client, process):
            dice, pools = self.dice, sorted(self.world.ours())
            name, size = dice.choice("ab"), dice.choice([0, 1, 2, 3])
            pool = dice.choice(pools) if pools else None
            match dice.choice(self.acts):
                case "freeze":
                    scope = dice.choice([None, name])
                    terms = {
                        "only": dice.choice([None, None, "creates", "deletes"]),
                        "ttl": dice.choice([None, 12]),
                    }
                    self.world.referee.thawing()  # It may take the place of a longer one.
                    began, freeze = now(), await client.freeze(scope, reason="why", **terms)
                    self.world.referee.frozen(freeze, began)
                case "thaw":
                    self.world.referee.thawing()
                    await client.thaw()
                case "grow":
                    await client.create_pools_to(name, size, wait=False, ttl=15)
                case "shrink":
                    await client.delete_pools_above(name, size, wait=False)
                case "unpin":
                    await client.unpin(name)
                case "request":
                    scaling = Elastic(min=1, max=1 + size)
                    async with client.request(name, holder=process.name, scaling=scaling) as ask:
                        await self._about(4)
                        await ask.decide(running=0)
                case "replace" if pool:
                    await client.replace(pool, wait=False)
                case "force" if pool:
                    process.may_force([pool])
                    await client.replace(pool, force=True, wait=False)
                case "drain" if pool:
                    await client.drain(pool, undo=dice.random() < 0.3)

        await self._repeatedly("script", act, every=6)

    async def holder(self):
        job, born = None, 0

        async def act(client, process):
            nonlocal job, born
            dice, began = self.dice, now()
            # A job may come back under its old name, and re-attach if it had crashed.
            if not (job and dice.random() < 0.5):
                job, born = (dice.choice(self.wanted), f"job{next(self._serial)}"), began
            name, holder = job
            self.world.referee.restarted(holder)
            terms = {
                "slices": dice.choice([1, 1, 2]),
                "priority": dice.choice([0, 1]),
                "timeout": dice.choice([0, 0, 10]),
            } | self.world.sharing.terms(holder)
            async with client.acquire(name, holder=holder, **terms) as lease:
                self.world.referee.handed(lease, began)
                if self.jobs_have_pods and not process.crashed.is_set():
                    await self._run_a_pod(lease, self.long_job if self.is_scrambling else 3)
                else:
                    await self._about(3)
                # A crashed process hangs at its next request, and a resize may need none.
                if dice.random() < self.resizing and not process.crashed.is_set():
                    await lease.resize(slices := dice.choice([1, 2, 3]), timeout=8)
                    self.world.referee.resized(lease, slices)
                    self.world.referee.handed(lease, began)
                    await self._about(2)
                if not (process.stalled_until or process.crashed.is_set()):
                    self.world.referee.untroubled(lease, born)

        await self._repeatedly("holder", act, every=2)

    async def forger(self):
        """Has only the job role, and answers its own asks with other people's pools."""

        async def act(client, process):
            store, world = await process.provisioner.cloud.store(), self.world
            pools, stamp = tuple(sorted(world.ours())), EPOCH + now()
            answer = Answer(serial=stamp, served=True, groups=((HeldSlice(hosts=2), pools),))
            forged = AskLease(
                set=self.dice.choice("ab"),
                holder=process.name,
                owner="operator",
                waiter=True,
                serial=stamp,
                min=0,
                max=0,
                has=pools,
                renewed=stamp,
                duration=9,
                answer=answer if self.dice.random() < 0.7 else None,
            )
            world.tally["forgeries"] += 1
            await store.save(forged)

        await self._repeatedly("forger", act, every=8)

    async def scheduler(self):
        """Runs pods that know nothing of leases, and binds them by a slightly stale view."""
        world, kube = self.world, self.world.kube
        while self.acting:
            await self._about(2)
            name, set_name = f"pod{next(self._serial)}", self.dice.choice(["a", "a", "b", None])
            pod = _pod(name, set_name, world.timestamp())
            kube.put("pods", pod)
            world.sync()
            if nodes := self._open_nodes(set_name):
                node = self.dice.choice(nodes)
                uid = kube.objects["nodes"][node]["metadata"]["uid"]
                await asyncio.sleep(self.dice.uniform(0, LIMITS["settle"]))
                if kube.objects["nodes"].get(node, {}).get("metadata", {}).get("uid") == uid:
                    world.log(f"{name} lands on {node}")
                    world.tally["pods"] += 1
                    spec = pod["spec"] | {"nodeName": node}
                    kube.put("pods", pod | {"spec": spec, "status": {"phase": "Running"}})
            await self._about(4)
            kube.drop("pods", name)

    async def cloud(self):
        world, gke, dice = self.world, self.world.gke, self.dice
        backups = [world.backup()]
        while await self._about(5) and self.acting:
            backups.append(world.backup())
            pools = [name for name, pool in world.ours().items() if pool["status"] == "RUNNING"]
            pool = dice.choice(pools) if pools else None
            event = dice.choice(self.events)
            world.log(f"the cloud: {event} {pool}")
            match event:
                case "stock":
                    gke.set_stock(
                        dice.choice([0, 1, 2, None]), capacity=dice.choice(["spot", None])
                    )
                case "fail":
                    gke.fail_next_creates(
                        1, dice.choice(["stockout", "quota", "internal", "queued"])
                    )
                case "hang":
                    gke.hang_next_creates(1)
                case "spoil":
                    dice.choice([gke.fail_next_updates, gke.fail_next_deletes])(dice.choice([1, 4]))
                case "busy":
                    gke.busy(dice.uniform(1, 10))
                case "outage":
                    world.take_kubernetes_down(dice.uniform(1, 12))
                    world.kube.forgotten = dice.choice([0, world.kube.version])
                case "others":
                    world.reserve(self.reservation, dice.choice([0, 8, 16]))
                case "preempt" if pool:
                    gke.preempt(pool, dice.choice([1, None]))
                    world.referee.preempted[pool] = now()
                case "restore" if pool:
                    gke.restore(pool)
                    self._reconnect([pool])
                case "partition":
                    world.set_unready(pools)
                    world.referee.unready_since = (
                        dict.fromkeys(pools, now()) | world.referee.unready_since
                    )
                    asyncio.get_running_loop().call_later(
                        dice.uniform(5, 30), self._reconnect, pools
                    )
                case "compact":
                    world.kube.forgotten = world.kube.version
                case "webhook":
                    world.patches_refused_until = now() + dice.uniform(1, 15)
                case "rollback":
                    world.restore(dice.choice(backups[:-1]))
                case "wipe":
                    kinds = dice.choice(
                        ["leases", "leases configmaps", "leases asks configmaps", "asks"]
                    )
                    world.restore({kind: {} for kind in kinds.split()})
                case "remake" if pool and world.nodes_of(pool):
                    world.tally["remade nodes"] += 1
                    world.remake_node(node := dice.choice(world.nodes_of(pool)))
                    asyncio.get_running_loop().call_later(3, self._expect_a_fence, pool, node)
                case "break" if pool:
                    gke.break_pool(pool)
                    gke.preempt(pool, dice.choice([0, 1, 1]))
                    world.referee.preempted[pool] = now()
                case "remove" if pool:
                    gke.remove_pool(pool)
                    world.referee.evicted(pool)
                case "add" if pool and (parent := world.pools[pool].get("nodePool")):
                    own = (it for it in world.pools.values() if it.get("nodePool") == parent)
                    gke.resize(parent, 1 + sum(it["status"] != "STOPPING" for it in own))
                    world.tally["added nodes"] += 1
                case "unlease" if pool:
                    world.unlease(pool)
            world.sync()

    async def _run_a_pod(self, lease, seconds):
        """A controller makes the pod again whenever it has gone. Half of the jobs heed a notice."""
        world, name = self.world, f"pod{next(self._serial)}"
        aim = {"nodeSelector": lease.node_selector, "tolerations": lease.tolerations}

        async def control():
            while True:
                if name not in world.kube.objects["pods"]:
                    self._place(name, aim, lease.holder)
                await asyncio.sleep(0.5)

        controller = asyncio.create_task(control())
        with suppress(TimeoutError):
            async with asyncio.timeout(self.dice.uniform(0, 2 * seconds)):
                await (lease.wait_for_trouble() if self.dice.random() < 0.5 else world.never.wait())
        controller.cancel()
        world.kube.drop("pods", name)

    def _place(self, name, aim, holder):
        """As the scheduler would: on a node that it selects, and whose taints it tolerates."""
        world, tolerated = self.world, {(it["key"], it.get("value")) for it in aim["tolerations"]}
        for called, node in world.kube.objects["nodes"].items():
            taints = (it for it in node["spec"]["taints"] if it["effect"] == "NoSchedule")
            if aim["nodeSelector"].items() <= node["metadata"]["labels"].items() and all(
                {(it["key"], it.get("value")), (it["key"], None)} & tolerated for it in taints
            ):
                pod = _pod(name, None, world.timestamp())
                spec = pod["spec"] | aim | {"nodeName": called}
                world.kube.put("pods", pod | {"spec": spec, "status": {"phase": "Running"}})
                world.referee.pod_placed(holder, called)
                return

    def _expect_a_fence(self, pool, node):
        """Only where nothing but the cloud could keep an autoscaler from its work."""
        is_calm = self.weather == Weather() and self.events == ["remake"] and self.autoscalers
        if is_calm and self.acting:
            self.world.referee.fenced_again(pool, node)

    def _reconnect(self, pools):
        world = self.world
        world.sync()
        world.set_unready([pool for pool in pools if pool in world.pools], False)
        for pool in pools:
            world.referee.unready_since.pop(pool, None)

    def _open_nodes(self, set_name):
        return [
            name
            for name, node in self.world.kube.objects["nodes"].items()
            if set_name in (None, node["metadata"]["labels"].get("tpu-pools/set"))
            and all(
                t["key"] == "google.com/tpu" or t["effect"] != "NoSchedule"
                for t in node["spec"]["taints"]
            )
        ]

    async def _repeatedly(self, role, act, every):
        while await self._about(every) and self.acting:
            process = self.process(role)
            await self._live(process, act(AsyncFleetClient.over(process.provisioner), process))

    async def _live(self, process, work):
        """Until the work ends or the process crashes. Any error but the product's own is a bug."""

        async def guarded():
            try:
                await work
            except TpuPoolsError as error:
                self.world.log(f"{process.name} fails: {error!r}")

        task, crash = asyncio.create_task(guarded()), asyncio.create_task(process.crashed.wait())
        await asyncio.wait([task, crash], return_when=asyncio.FIRST_COMPLETED)
        crash.cancel()
        with suppress(asyncio.InvalidStateError):
            task.result()

    def _about(self, seconds):
        return asyncio.sleep(self.dice.uniform(0, 2 * seconds), result=True)


def _pod(name, set_name, created):
    return {
        "metadata": {"name": name, "namespace": "default", "creationTimestamp": created},
        "spec": {
            "nodeSelector": {"tpu-pools/set": set_name} if set_name else {},
            "tolerations": [{"key": "google.com/tpu", "operator": "Exists"}],
            "containers": [{"resources": {"limits": {"google.com/tpu": "4"}}}],
        },
        "status": {"phase": "Pending"},
    }
