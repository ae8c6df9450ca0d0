"""A continuous-batching decode loop over a paged cache, under one CUDA graph.

    python examples/continuous_batching.py

Requests come and go, and the graph is captured once: the kernel reads the lengths and the page table on the GPU, and an
empty slot has length 0. The "model" is one attention layer with random weights, whose output is its next input.
"""

import random
from collections import deque

import torch

import tunekit

SLOTS, HEADS, KV_HEADS, DIM = 8, 32, 8, 128
PAGE, MOST_PAGES = 16, 128  # a request holds up to 2,048 tokens
SPARE_PAGE = SLOTS * MOST_PAGES  # where empty slots write


class Server:
    def __init__(self):
        self.weights = torch.randn(DIM, 3 * DIM, dtype=torch.bfloat16) / DIM**0.5
        self.states = torch.zeros(SLOTS, HEADS, DIM, dtype=torch.bfloat16)
        self.k_cache, self.v_cache = torch.zeros(2, SPARE_PAGE + 1, PAGE, KV_HEADS, DIM, dtype=torch.bfloat16)
        self.page_table = torch.full((SLOTS, MOST_PAGES), SPARE_PAGE, dtype=torch.int32)
        self.lengths = torch.zeros(SLOTS, dtype=torch.int32)
        self.free_pages = random.sample(range(SPARE_PAGE), SPARE_PAGE)
        self.pages = {}  # by slot

    def admit(self, slot, prompt, new_tokens):
        """Takes the pages that the request will need. Random keys and values stand for its prefill."""
        pages = self.pages[slot] = [self.free_pages.pop() for _ in range(-(-(prompt + new_tokens) // PAGE))]
        self.page_table[slot, : len(pages)] = torch.tensor(pages)
        for cache in (self.k_cache, self.v_cache):
            cache[pages] = torch.randn_like(cache[pages])
        self.lengths[slot], self.states[slot] = prompt, torch.randn(HEADS, DIM)

    def release(self, slot):
        self.free_pages += self.pages.pop(slot)
        self.lengths[slot], self.page_table[slot] = 0, SPARE_PAGE

    def step(self):
        """One token for each request. Nothing here reads a tensor on the host."""
        q, k, v = (torch.nn.functional.rms_norm(self.states, (DIM,)) @ self.weights).chunk(3, -1)
        page, row = self.page_table[torch.arange(SLOTS), self.lengths // PAGE], self.lengths % PAGE
        self.k_cache[page, row], self.v_cache[page, row] = k[:, :KV_HEADS], v[:, :KV_HEADS]
        self.lengths += self.lengths > 0
        out = tunekit.attention_paged(q[:, None], self.k_cache, self.v_cache, self.page_table, self.lengths)
        self.states.copy_(out[:, 0])
        return q

    def error(self, slot, q):
        """Of the last step, against SDPA on the request's gathered pages."""
        pages, length = self.pages[slot], int(self.lengths[slot])
        k, v = (cache[pages].flatten(0, 1)[:length].transpose(0, 1) for cache in (self.k_cache, self.v_cache))
        wanted = torch.nn.functional.scaled_dot_product_attention(q[slot, :, None], k, v, enable_gqa=True)[:, 0]
        return float((self.states[slot] - wanted).float().norm() / wanted.float().norm())


def main():
    server = Server()
    server.step()  # builds and loads the kernel
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        q = server.step()

    waiting = deque((random.randint(1, 1900), random.randint(1, 100)) for _ in range(40))
    tokens_left, steps, errors = {}, 0, []
    while waiting or tokens_left:
        for slot in range(SLOTS):
            if waiting and slot not in tokens_left:
                prompt, tokens_left[slot] = waiting.popleft()
                server.admit(slot, prompt, tokens_left[slot])
        graph.replay()
        steps += 1
        for slot in list(tokens_left):
            tokens_left[slot] -= 1
            if not tokens_left[slot]:
                errors.append(server.error(slot, q))
                server.release(slot)
                del tokens_left[slot]
    print(f"{len(errors)} requests in {steps} replays of one graph; they differ from SDPA by at most {max(errors):.1e}")
    print(tunekit.stats())
    return errors


if __name__ == "__main__":
    with torch.device("cuda"), torch.inference_mode():
        main()
