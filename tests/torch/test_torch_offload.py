"""hetrun.torch.offload, on the CPU and through a stand-in for CUDA. Nothing here runs on a GPU."""

from support import pytorch


def test_offload_changes_no_result_and_refuses_bad_input(run_once):
    pytorch.run_cases(run_once, "cases_offload.py", pytorch.FOLDER / "cases_saved_tensors.py")


def test_two_ranks_train_as_without_offload(run_once):
    variables = pytorch.environment(run_once.mpi) | {"GLOO_SOCKET_IFNAME": "lo"}
    command = [pytorch.interpreter(), pytorch.FOLDER / "offload_ddp.py"]
    store = run_once.folder / "store"
    for job in [run_once.spawn([*command, rank, store], variables) for rank in "01"]:
        job.finish(timeout=300)
