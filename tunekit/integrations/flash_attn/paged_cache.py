"""flash-attn's K/V caches as pages, and appending to them. The host reads no tensor, and copies no cache."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tunekit.errors import TunekitError


class PagedCache(NamedTuple):
    """In the order of `attention_paged`'s arguments."""

    k: Tensor  # (pages, page size, heads, dim)
    v: Tensor
    page_table: Tensor  # (batch, most pages)

    @property
    def capacity(self) -> int:
        """The most tokens of one request."""
        return self.page_table.shape[1] * self.k.shape[1]

    def append(self, k: Tensor, v: Tensor, starts: Tensor) -> None:
        """Write (batch, new, heads, dim) at each request's start. A token that has no page is not written."""
        positions = starts[:, None].long() + torch.arange(k.shape[1], device=k.device)
        pages, slots = self._locate(positions)
        has_page = (positions >= 0) & (positions < self.capacity) & (pages >= 0) & (pages < self.k.shape[0])
        has_page = has_page.flatten()

        # Dropping those tokens would take a sync. Each repeats the write of the first token that has a page instead.
        # If no token has one, they all write back what is there.
        tokens = torch.arange(has_page.numel(), device=k.device)
        tokens = torch.where(has_page, tokens, has_page.byte().argmax())
        place = (pages.flatten()[tokens].clamp(0, self.k.shape[0] - 1), slots.flatten()[tokens])
        any_has_page = has_page.any()
        for cache, new in ((self.k, k), (self.v, v)):
            if cache.element_size() == 1:  # PyTorch's indexing lacks some 8-bit floats
                cache, new = cache.view(torch.uint8), new.view(torch.uint8)
            cache[place] = torch.where(any_has_page, new.flatten(0, 1)[tokens], cache[place])

    def from_token(self, first: Tensor) -> "PagedCache":
        """The same memory in pages of one token, in which each request starts at its `first` token."""
        (k, steps), (v, v_steps) = _one_token_pages(self.k), _one_token_pages(self.v)
        if steps != v_steps:
            raise TunekitError("cache_leftpad and seqused_k need K and V to be laid out alike")
        pages, slots = self._locate(first[:, None].long() + torch.arange(self.capacity, device=first.device))
        return PagedCache(k, v, (pages * steps[0] + slots * steps[1]).int())

    def _locate(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The page and the slot within it, for (batch, n) positions. Those past the table get its last page."""
        page_size, width = self.k.shape[1], self.page_table.shape[1]
        columns = (positions // page_size).clamp(0, width - 1)
        return self.page_table.gather(1, columns).long(), positions % page_size


def _one_token_pages(cache: Tensor) -> tuple[Tensor, tuple[int, int]]:
    """A view in which token `slot` of `page` is the page `page * steps[0] + slot * steps[1]`, and those steps."""
    pages, slots, heads, dim = cache.shape
    page_stride = cache.stride(0) if pages > 1 else 0
    slot_stride = cache.stride(1) if slots > 1 else 0
    stride = math.gcd(page_stride, slot_stride) or heads * dim
    steps = (page_stride // stride, slot_stride // stride)
    count = (pages - 1) * steps[0] + (slots - 1) * steps[1] + 1
    return cache.as_strided((count, 1, heads, dim), (stride, stride, cache.stride(2), cache.stride(3))), steps
