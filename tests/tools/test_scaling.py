"""`hetrun launch --deadline`. The hosts are network namespaces on one machine.

The test app sleeps for its items, so a host's speed hardly depends on the load. Each test ends its
job once it has seen the decision; bench/campaign.py measures whether deadlines are met.
"""

import pytest

from support.harness import BUILDS, wait_for

pytestmark = pytest.mark.parametrize("run", BUILDS[:1], indirect=True, ids=lambda mpi: mpi.name)


def work(seconds):
    """So much work for one host, which is ten times slower while its token is there."""
    return ["--items", str(100 * seconds), "--item-ms", "10", "--slow-token", "slow-{}"]


def changes(run):
    def numbers(names):
        return [int(name.split(".")[-1]) for name in names]

    return [
        (event["reason"], numbers(event["added"]), numbers(event["released"]))
        for event in run.events("hosts_chosen")
    ]


def stop(job):
    job.process.terminate()
    job.finish(75)


def test_a_deadline_out_of_reach_takes_all_hosts_and_the_sum_is_right(run, network):
    network.list_hosts(1, 2, 3, 4)
    job = network.launch_triangle(
        "--deadline", "3", job=[*work(16), "--max-restarts", "0"]
    ).finish()
    assert changes(run) == [("grow", [2, 3, 4], [])]
    assert [len(start["hosts"]) for start in run.events("job_launched")] == [1, 4]
    assert job.stderr.count("will miss the deadline") == 1 and "checked: 1" in job.stdout
    assert [path.name for path in run.folder.iterdir() if path.is_dir()] == []


def test_hosts_are_added_and_then_released_when_the_work_gets_easier(run, network):
    """At first the work would take one host 2,200 s, and later 220 s.

    Four hosts then have 50 s left. A job within ten starts of its end would keep them, and on a
    busy machine a start takes 2 s.
    """
    tokens = [run.folder / f"slow-h{host}" for host in range(1, 5)]
    for token in tokens:
        token.touch()
    network.list_hosts(1, 2, 3, 4)
    job = network.launch_triangle("--deadline", "200", job=work(220))
    network.await_job_on(1, 2, 3, 4)
    for token in tokens:
        token.unlink()
    wait_for(lambda: len(run.events("generation_started")) == 3)
    (grow, (reason, added, released)) = changes(run)
    assert (grow, reason, added) == (("grow", [2, 3, 4], []), "release", [])
    assert len(released) >= 2 and len(run.events("job_launched")[2]["hosts"]) == 4 - len(released)
    stop(job)


def test_a_host_that_stays_slow_is_left_for_another(run, network):
    network.list_hosts(1, 2, 3)
    (run.folder / "slow-h1").touch()
    job = network.launch_triangle("--deadline", "200", "--min-nodes", "2", job=work(80))
    network.await_job_on(2, 3)
    assert changes(run) == [("migrate", [3], [1])]
    wait_for(lambda: run.events("generation_started")[1]["resumed_share"] > 0)
    stop(job)


@pytest.mark.parametrize(
    "arguments,cause",
    [
        ("--deadline 60 -- ep --class S", "--deadline needs --hostfile"),
        ("--deadline 60 -n 2 -- ep --class S", "cannot be used with"),
        ("--deadline soon --hostfile hosts -- ep --class S", "expected a time"),
        ("--deadline 60 --hostfile hosts -- exec -- true", "--deadline needs an app"),
        ("--deadline 60 --hostfile hosts -- map a -ob -- true", "cut off the tasks of map"),
    ],
)
def test_a_deadline_that_cannot_be_followed_is_refused(run, arguments, cause):
    assert cause in run.launch(*arguments.split()).finish(2).error()
    assert not list(run.folder.iterdir())
