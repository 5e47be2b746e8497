"""How long saving 1 GB blocks a script: `hetrun.torch.Checkpoint` beside `torch.save`."""

import json
import os
import shutil
import statistics
import subprocess
import sys

from common import HETRUN, ROOT, WORK, Bench, events
from python_sums import package_environment


def run(bench: Bench) -> None:
    folder = WORK / "torch-saved"
    shutil.rmtree(folder, ignore_errors=True)
    (WORK / "events.jsonl").unlink(missing_ok=True)
    python = os.environ.get("HETRUN_TEST_TORCH", sys.executable)
    options = ["--devices", "cpu", "--checkpoint", str(folder), "--checkpoint-interval", "0.001"]
    script = [python, str(ROOT / "bench/peers/torch_saving.py"), str(bench.repeats)]
    command = [HETRUN, "exec", *options, "--events", "events.jsonl", "--quiet", "--", *script]
    times_s = json.loads(subprocess.check_output(command, env=package_environment(), cwd=WORK))
    shutil.rmtree(folder)
    times_s["the agent's write"] = [event["duration_s"] for event in events("state_written")]
    for name, found in times_s.items():
        spread = f"{min(found):.3g} to {max(found):.3g}"
        bench.show(name, f"{statistics.median(found):.3g} s ({spread})")
    copies_s, peer_s = times_s["Checkpoint"], statistics.median(times_s["torch.save and fsync"])
    bench.check("blocked time over torch.save's", statistics.median(copies_s) / peer_s, most=0.2)
    bench.check("  for the first copy", copies_s[0] / peer_s, most=0.2)
