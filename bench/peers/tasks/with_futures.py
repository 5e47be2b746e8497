"""Usage: mpirun python -m mpi4py.futures with_futures.py BATCH BACKOFF_US"""

import sys
from itertools import repeat

import work
from mpi4py.futures import MPIPoolExecutor

if __name__ == "__main__":
    batch, backoff_us = map(int, sys.argv[1:])
    with MPIPoolExecutor(backoff=backoff_us / 1e6, main=False) as pool:
        pool.bootup(wait=True)
        # Every worker has imported the work before the clock starts.
        list(pool.map(work.firsts, [1] * pool.num_workers))
        work.answer(sum(pool.map(work.run, work.firsts(batch), repeat(batch), unordered=True)))
