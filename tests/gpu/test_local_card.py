import torch

from tunekit.runtime.launch.driver import target_of
from tunekit.table.gpus import architecture, local_card


def test_the_standard_library_finds_the_card_that_torch_does():
    target = target_of(torch.device("cuda", 0))
    assert local_card() == (target.gpu, target.arch, target.sms)
    assert architecture(target.gpu) in (target.arch, None)
