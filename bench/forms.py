"""Five forms of `hetrun kernel`, beside KeOps and parallel Numba loops."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from common import HETRUN, ROOT, WORK, Bench, Command, interleave, report, timed

ROWS = 20480
# The peers compute only the first targets. Their rates do not depend on how many there are.
PEER_TARGETS = ROWS // 4
EXAMPLES = ROOT / "examples" / "kernels"
GAUSSIAN = """real term(const real *item, const real *target) {
    real dx = item[0] - target[0], dy = item[1] - target[1], dz = item[2] - target[2];
    return item[3] * exp(-GAMMA * (dx * dx + dy * dy + dz * dz));
}
"""
# The most that results may differ by, over the largest result.
TOLERANCES = {"f32": 1e-4, "f64": 1e-11}
LEAST_SPEED_UPS = {"KeOps": 3, "Numba": 0.85}


@dataclass
class Form:
    """`name` is that of its file, and of each peer's function, which also takes `setting`."""

    title: str
    name: str
    options: str
    setting: float = 0
    target_scale: float = 1


FORMS = [
    Form("Gaussian", "gaussian", "--set=GAMMA={}", 5),
    Form("Fourier", "fourier", "--complex", target_scale=20),
    Form("Forces", "forces", "--values=3 --set=SOFT={}", 0.01),
    Form("Log-sum-exp", "sinkhorn", "--reduce=logsumexp --set=EPSILON={}", 0.05),
    Form("10 nearest", "neighbours", "--reduce=smallest:{} --indices=rows.npy", 10),
]


def own_rate(command: Command) -> float:
    """The best of three runs, by the time in the loops."""
    seconds = []
    for _ in range(3):
        timed(command)
        seconds.append(float(report()["devices"][0]["busy_s"]))
    return ROWS * ROWS / min(seconds)


def peer_rate(compute: Callable[[], object]) -> float:
    seconds = []
    for _ in range(3):
        started = time.perf_counter()
        compute()
        seconds.append(time.perf_counter() - started)
    return ROWS * PEER_TARGETS / min(seconds)


def difference(found: object, items: np.ndarray, targets: np.ndarray) -> float:
    """From hetrun's result to a peer's, over the largest value.

    Rounding may swap two neighbours, so row numbers are judged by the squares that they lead to.
    """
    own, results = np.load(WORK / "forms.npy")[:PEER_TARGETS], [found]
    if isinstance(found, tuple):
        rows = [found[1], np.load(WORK / "rows.npy")[:PEER_TARGETS]]
        results = [found[0], *(np.square(items[r, :3] - targets[:, None]).sum(2) for r in rows)]
    differences = [np.abs(np.reshape(np.asarray(one), own.shape) - own).max() for one in results]
    return float(np.max(differences) / np.abs(own).max())


def run(bench: Bench) -> None:
    # KeOps reads these when it is imported. By default it compiles for the oldest CPUs.
    os.environ.setdefault("CXXFLAGS", "-march=native")
    os.environ.setdefault("KEOPS_CACHE_FOLDER", str(WORK / "keops"))
    os.environ["KEOPS_VERBOSE"] = os.environ["PYKEOPS_VERBOSE"] = "0"
    import forms_keops
    import forms_numba

    bench.show("Numba has SVML's vector math", "yes" if forms_numba.HAS_SVML else "no")
    (WORK / "gaussian.c").write_text(GAUSSIAN)
    random = np.random.default_rng(0)
    all_items, points = random.random((ROWS, 4)), random.random((ROWS, 3))
    for form in FORMS:
        for precision, real in [("f32", "f4"), ("f64", "f8")]:
            items = all_items.astype(real)
            places = all_items[:, :3] if form.name == "forces" else points
            targets = (places * form.target_scale).astype(real)
            np.save(WORK / "items.npy", items)
            np.save(WORK / "targets.npy", targets)
            source = (WORK if form.name == "gaussian" else EXAMPLES) / f"{form.name}.c"
            own = [HETRUN, "kernel", str(source), "--input=items.npy", "--targets=targets.npy"]
            own += [*form.options.format(form.setting).split(), f"--precision={precision}"]
            own += ["--devices=cpu", "-o", "forms.npy", "--report=report.json"]
            targets = targets[:PEER_TARGETS]
            peers = {
                name: getattr(module, form.name)(items, targets, form.setting)
                for name, module in [("KeOps", forms_keops), ("Numba", forms_numba)]
            }
            # These calls compile.
            timed(own)
            results = [compute() for compute in peers.values()]
            worst = float(np.max([difference(found, items, targets) for found in results]))
            trials: dict[str, Callable[[], float]] = {"hetrun": partial(own_rate, own)}
            trials |= {name: partial(peer_rate, compute) for name, compute in peers.items()}
            rates = interleave(trials, bench.repeats)
            title = f"{form.title}, {precision}"
            shown = ", ".join(f"{name} {rate / 1e9:.2f}" for name, rate in rates.items())
            bench.show(f"{title}: 1e9 pairs/s", shown)
            for name, least in LEAST_SPEED_UPS.items():
                bench.check(f"  {title}, over {name}", rates["hetrun"] / rates[name], least)
            tolerance = TOLERANCES[precision]
            bench.check(f"  {title}, difference over {tolerance:g}", worst / tolerance, most=1)
