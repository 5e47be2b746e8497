"""Usage: with_dask.py WORKERS BATCH IS_EAGER

An eager client fetches each result when it is ready, so that a worker's death loses none.
"""

import sys

import work
from distributed import Client, LocalCluster, as_completed

if __name__ == "__main__":
    workers, batch, is_eager = map(int, sys.argv[1:])
    cluster = LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    )
    with cluster, Client(cluster) as client:
        # Every worker has imported the work before the clock starts.
        client.run(work.firsts, 1)
        futures = client.map(work.run, work.firsts(batch), batch=batch, pure=False)
        if is_eager:
            futures = as_completed(futures, with_results=True)
            work.answer(sum(part for _, part in futures))
        else:
            work.answer(sum(client.gather(futures)))
