"""`hetrun.torch.from_pretrained` gives the model that transformers gives."""

from support import pytorch


def test_loading(run_once):
    pytorch.run_cases(run_once, "cases_pretrained.py")
