"""Image models from timm, in a script that knows nothing of tunekit. Run it with `python`, then with `tunekit run`.

The weights are random. Prints each model's median time for a batch, and a figure of its output for comparing runs.
"""

import statistics
import time

import timm
import torch

BATCH_SIZES = {"vit_base_patch16_224": 256, "vit_base_patch14_dinov2": 32, "vit_so400m_patch14_siglip_384": 32}
ROUNDS = 20


@torch.inference_mode()
def main() -> None:
    for name, batch_size in BATCH_SIZES.items():
        torch.manual_seed(0)
        with torch.device("cuda"):
            model = timm.create_model(name).to(torch.bfloat16).eval()
            images = torch.randn(batch_size, *model.pretrained_cfg["input_size"], dtype=torch.bfloat16)
        seconds = []
        for _ in range(ROUNDS):
            start = time.perf_counter()
            mean_output = model(images).float().abs().mean().item()  # which waits for the GPU
            seconds.append(time.perf_counter() - start)
        milliseconds = statistics.median(seconds) * 1e3
        print(f"{name}: {milliseconds:.2f} ms a batch, the first {seconds[0]:.2f} s, mean |output| {mean_output:.4f}")


if __name__ == "__main__":
    main()
