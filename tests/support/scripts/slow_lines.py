"""A loader with one slow line, in the workers that the argument names. `hang` slows down, and then hangs."""

import queue
import sys
import threading
import time
from itertools import chain

import torch

HOW = sys.argv[1]


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 120 if HOW == "hang" else 70

    def __getitem__(self, index):
        time.sleep(0.002)
        if HOW != "hang" or index >= 40:
            time.sleep(0.04)  # slow
        if index == 110:
            threading.Event().wait()  # hangs
        return torch.ones(4)


def prefetched(loader):
    box = queue.Queue(2)
    threading.Thread(target=lambda: [box.put(each) for each in chain(loader, [None])], daemon=True).start()
    while (batch := box.get()) is not None:
        yield batch


if __name__ == "__main__":
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    workers = {} if HOW == "thread" else {"num_workers": 1, "multiprocessing_context": HOW.replace("hang", "fork")}
    loader = torch.utils.data.DataLoader(Rows(), **workers)
    for batch in prefetched(loader) if HOW == "thread" else loader:
        model(batch).sum().backward()
        optimizer.step()
        time.sleep(0.005)
