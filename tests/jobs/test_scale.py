"""Many ranks and very many items. The items sleep, so few cores are enough."""


def test_32_ranks_add_ten_billion_items(run_once):
    run, items, period = run_once, 10**10, 1 << 16
    devices = "--devices=" + ",".join(["cpu:1"] * 31)
    options = [f"--items={items}", f"--item-ms={62e3 / items}", devices, "--report=report.json"]
    run.triangle(*options, ranks=32)
    report = run.json("report.json")
    whole, rest = divmod(items, period)
    assert report["result"]["first"] == whole * sum(range(period + 1)) + sum(range(rest + 1))
    assert len({device["rank"] for device in report["devices"]}) == 31
    # Even a bit for each item would be 1.25 GB.
    assert report["peak_memory_bytes"] < 1e9
