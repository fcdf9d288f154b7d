"""The faults that strike between two moves. Those that strike within one ask `World.strikes`."""

from forerun.storage.model.messages import Evict
from forerun.workflows.holder import giving_up

_CRASHES = ("host crash", "log crash", "engine crash", "worker crash", "router restart")
BLOWS = (
    *_CRASHES,
    "lost session",
    "stale holder",
    "blocked holder",
    "slow log",
    "graceful stop",
    "eviction",
    "time jump",
)
CLUSTER_BLOWS = ("node crash", "silent node", "lost uplink", "spreading", "lost store")


def _evacuate(world, host):
    """The node's log commits nothing for a while, and the supervisor takes what the host gives up."""
    host.node.slow_until = world.now + world.rng.choice((0, 0.5, 10))
    host.stop()
    holds = [hold for holder in host.holders for hold in holder.holds.values()]
    with host.loop:
        spared = frozenset(id for holder in host.holders for id in giving_up.give_up_runs(holder))
    for hold in holds:
        if hold.run_id not in spared:
            world.happened["runs given up"] += 1
            for body in world.witness.running:
                is_in_flight = body.hold is hold and not body.is_overdue(world.now)
                world.ledger.expect(not is_in_flight, f"{hold.run_id} was given up while {body} ran")
            if run := world.ledger.runs.get(hold.run_id):  # Its uncommitted results are lost, as in a crash.
                run.taken_at = max(run.taken_at, hold.epoch)
    world.order(Evict(host.name, spared=spared))


def deal(world, blow):
    rng = world.rng
    holding = [host for host in world.hosts if any(desk.holder.holds for desk in host.desks)]
    host = rng.choice(holding or world.hosts or [None])
    if blow == "log crash":
        rng.choice(world.all_logs).restart()
    elif blow == "engine crash":
        world.stop_hosts()
        for log in world.all_logs:
            log.orders = []
            log.calls = [call for call in log.calls if not call[0].closed]
            log.restart()
    elif blow == "lost session":
        peers = [*world.client.counters, *(desk for each in world.hosts for desk in each.desks)]
        rng.choice(peers).line.break_session()
    elif blow == "time jump":
        world.now += rng.choice((0.05, 1, 100))
    elif blow == "slow log":
        rng.choice(world.all_logs).slow_until = world.now + rng.choice((0.05, 0.5, 10))
    elif blow == "node crash":
        world.lose_node(rng.choice(world.nodes))
    elif blow == "silent node":
        rng.choice(world.nodes).fall_silent()
    elif blow == "lost uplink":
        rng.choice(world.uplinks).line.break_session()
    elif blow == "router restart":
        world.providers.restart_router()
    elif blow == "worker crash":
        if world.workers:
            attempt = (worker := rng.choice(world.workers)).attempt
            world.witness.lost_workers.add(
                (world.witness.views[attempt.hold.vm.core].log, attempt.call.position)
            )
            worker.die()
    elif host is None:
        return
    elif blow == "host crash":
        world.crash(host, Evict(host.name, strikes=1))
    elif blow == "spreading":
        host.keep_only(rng.randrange(2))
    elif blow == "lost store":
        if host.node and not host.is_stuck:
            _evacuate(world, host)
    elif blow == "graceful stop":
        if not host.is_stuck:
            host.stop()
    elif blow == "blocked holder":
        host.watch.block_holders(rng.choice((0.02, 0.5, 4)))
    elif blow == "stale holder":
        host.frozen_until, host.evicted = world.moves + rng.choice((0, 10, 40)), True
        world.ledger.lost_hosts.add(host.name)
        world.order(Evict(host.name, strikes=rng.randrange(2)))
        for desk in host.desks if rng.random() < 0.7 else ():
            desk.line.break_session()  # so that it isn't told
    else:
        for desk in host.desks:
            for run_id in world.ledger.runs:
                desk.holder.evict(run_id)
