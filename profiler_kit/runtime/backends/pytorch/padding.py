"""Count the padding in a sample of a script's batches, between blocks of steps. It never waits for a GPU."""

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

FIRST_BATCHES, BATCHES_A_BLOCK = 256, 8
"""All of the first are counted, so that a short run is exact, and then a few of each block."""

MOST_TOKENS_HELD = 1 << 18
IGNORED_LABEL = -100


class PaddingCount:
    def __init__(self) -> None:
        self.wants_batch = True
        self._seen = self._held_tokens = 0
        self._batches: list[tuple[Tensor, int, int | None, dict[str, Tensor]]] = []
        self._unread: deque[tuple[Tensor, Any, int, int]] = deque()
        self._tokens_before = 0
        self._tokens = self._padding = self._beyond = 0.0
        self._is_sure = False

    def hold(self, ids: Tensor, batch_axis: int, padding_id: int | None, args: Any, kwargs: dict[str, Any]) -> None:
        """Keep a call's token ids until the block ends, with whatever may mark their padding."""
        shapes = ids.shape, ids.shape[::-1]
        marks = {name: x for name, x in _named(args, kwargs) if x is not ids and x.shape in shapes}
        self._batches.append((ids, batch_axis, padding_id, {k: x for k, x in marks.items() if not x.requires_grad}))
        self._seen, self._held_tokens = self._seen + 1, self._held_tokens + ids.numel()
        has_enough = self._seen >= FIRST_BATCHES and len(self._batches) >= BATCHES_A_BLOCK
        self.wants_batch = not has_enough and self._held_tokens < MOST_TOKENS_HELD

    def shares(self, tokens_so_far: int) -> tuple[float, float] | None:
        """Of all tokens: the padding, and the part of it beyond each batch's longest sequence. None if nothing tells.

        The held batches stand for the tokens since the last call. A GPU's counts come in at a later call.
        """
        batches, sampled = self._batches, self._held_tokens
        self._batches, self._held_tokens, self.wants_batch = [], 0, True
        tokens, self._tokens_before = tokens_so_far - self._tokens_before, tokens_so_far
        if batches and tokens:
            device = batches[0][0].device
            counts = torch.stack([count_padding(*batch).to(device) for batch in batches]).sum(0)
            done = None
            if counts.is_cuda:
                counts, done = counts.to("cpu", non_blocking=True), torch.cuda.Event()
                done.record(torch.cuda.current_stream(device))
            self._unread.append((counts, done, sampled, tokens))
        while self._unread and (self._unread[0][1] is None or self._unread[0][1].query()):
            counts, _, sampled, tokens = self._unread.popleft()
            padding, beyond, sure = counts.tolist()
            self._tokens, self._is_sure = self._tokens + tokens, self._is_sure or bool(sure)
            self._padding += tokens * padding / sampled
            self._beyond += tokens * beyond / sampled
        return (self._padding / self._tokens, self._beyond / self._tokens) if self._is_sure else None


def _named(args: Any, kwargs: Mapping[Any, Any]) -> Iterator[tuple[str, Tensor]]:
    for name, value in (*enumerate(args), *kwargs.items()):
        if isinstance(value, Tensor) and not value.is_nested:
            yield str(name), value
        elif isinstance(value, Mapping):
            yield from _named((), value)


def count_padding(ids: Tensor, batch_axis: int, padding_id: int | None, marks: dict[str, Tensor]) -> Tensor:
    """The padding tokens, those beyond the longest sequence, and 1 if the batch tells for sure."""
    as_rows = {name: (x.T if batch_axis and x.shape == ids.shape else x).to(ids.device) for name, x in marks.items()}
    ids = ids.T if batch_axis else ids
    padding, is_told = _padding(ids, padding_id, {name: x for name, x in as_rows.items() if x.shape == ids.shape})
    rows = padding.sum(1)
    return torch.stack([rows.sum(), rows.amin() * len(rows), (padding.any() | is_told).long()])


def _padding(ids: Tensor, padding_id: int | None, marks: dict[str, Tensor]) -> tuple[Tensor, bool]:
    """Where the padding is, and whether finding none means that there is none."""
    if (mask := marks.get("attention_mask")) is not None and not mask.is_floating_point():
        return mask == 0, True
    # Other masks may mean either way, and labels are also ignored for a prompt. So the ids must bear them out.
    guesses = []
    for each in marks.values():
        zeros, ones = each == 0, each == 1
        is_mask = (zeros | ones).all()
        guesses += [zeros & is_mask, ones & is_mask, each.isneginf() | (each.long() == IGNORED_LABEL)]
    padding = torch.zeros_like(ids, dtype=torch.bool)
    for run in (run for guess in guesses for run in _runs_at_the_ends(guess)):
        highest = torch.where(run, ids, ids.amin()).amax()
        is_one_token = highest == torch.where(run, ids, ids.amax()).amin()
        # A single token at each row's start or end is a marker, such as BOS.
        padding = padding | (run & is_one_token & (run.sum(1).amax() > 1))
    for run in _runs_at_the_ends(ids == padding_id) if padding_id is not None else ():
        padding = padding | run
    return padding, padding_id is not None or any(name.endswith("padding_mask") for name in marks)


def _runs_at_the_ends(marked: Tensor) -> tuple[Tensor, Tensor]:
    others = ~marked
    return others.cumsum(1) == 0, others.flip(1).cumsum(1).flip(1) == 0
