"""What a job asked of the stand-in for CUDA's driver, when STAND_IN_LOG names the file `log`."""


def calls_of(run):
    """For each line of the log: the physical `gpu`, the `call`, and then the call's details."""
    lines = map(str.split, (run.folder / "log").read_text().splitlines())
    return [
        {"gpu": gpu, "call": call, **dict(word.partition("=")[::2] for word in details)}
        for _, gpu, call, *details in lines
    ]


def uploaded_bytes(run):
    return sum(int(it["bytes"]) for it in calls_of(run) if it["call"] == "cuMemcpyHtoDAsync")
