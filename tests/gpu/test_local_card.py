import torch

from tunekit.kernels.target import target_at
from tunekit.table.gpus import architecture, card_at, device_count, memory_to_share


def test_the_standard_library_finds_the_card_that_torch_does():
    card, target = torch.cuda.get_device_properties(0), target_at(0)
    assert card_at(0) == (card.name, f"sm_{card.major}{card.minor}", card.multi_processor_count)
    assert (device_count(), target.l2_bytes) == (torch.cuda.device_count(), card.L2_cache_size)
    assert memory_to_share(0) in (0, card.total_memory)
    assert architecture(target.gpu) in (target.arch, None)
