"""LoRA fine-tuning, in a script that knows nothing of tunekit. Run it with `python`, then with `tunekit run`.

The model has the sizes of Llama 3.2 1B and random weights. Examples of 512 to 2,048 tokens are all padded to 2,048, so
that SDPA never meets a new length. Prints the median time of a step, and the mean loss for comparing runs.
"""

import statistics
import tempfile
import time

import peft
import torch
import transformers

STEPS, BATCH_SIZE, SHORTEST, LONGEST = 16, 4, 512, 2048
CONFIG = transformers.LlamaConfig(
    hidden_size=2048, intermediate_size=8192, num_hidden_layers=16, num_key_value_heads=8, vocab_size=128256
)


class Stopwatch(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *_: object, **__: object) -> None:
        self.start = time.perf_counter()

    def on_step_end(self, *_: object, **__: object) -> None:
        torch.cuda.synchronize()
        self.seconds.append(time.perf_counter() - self.start)


def example() -> dict[str, torch.Tensor]:
    tokens = torch.randint(CONFIG.vocab_size, (LONGEST,))
    is_token = torch.arange(LONGEST) < torch.randint(SHORTEST, LONGEST, ())
    return {"input_ids": tokens, "attention_mask": is_token.long(), "labels": tokens.where(is_token, -100)}


def main() -> None:
    transformers.set_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    examples, stopwatch = [example() for _ in range(STEPS * BATCH_SIZE)], Stopwatch()
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder, per_device_train_batch_size=BATCH_SIZE, max_steps=STEPS, bf16=True, save_strategy="no"
        )
        loss = (
            transformers.Trainer(model, arguments, train_dataset=examples, callbacks=[stopwatch]).train().training_loss
        )
    milliseconds = statistics.median(stopwatch.seconds) * 1e3
    print(f"{milliseconds:.1f} ms a step, the first {stopwatch.seconds[0]:.2f} s, mean loss {loss:.4f}")


if __name__ == "__main__":
    main()
