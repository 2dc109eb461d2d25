"""Small trainings that load their data in different ways: `python data.py NAME`."""

import multiprocessing
import os
import random
import sys
import tempfile
import time

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, WeightedRandomSampler, get_worker_info

SIZE = 160
TABLE = torch.randn(SIZE, 8, generator=torch.Generator().manual_seed(0))
MODULE_RNG = np.random.default_rng(3)


def train(loader, *, epochs=3, validation=None, each_epoch=None, each_step=None, model=None, accumulate=1):
    model = model or nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for epoch in range(epochs):
        if each_epoch:
            each_epoch(epoch)
        for number, batch in enumerate(loader, 1):
            x, y = batch.values() if isinstance(batch, dict) else batch
            nn.functional.cross_entropy(model(x.float()), y % 4).backward()
            if number % accumulate == 0:
                optimizer.step()
                optimizer.zero_grad()
            if each_step:
                each_step(number)
        with torch.no_grad():
            for x, _ in validation or ():
                model(x.float())


class Items(Dataset):
    """`get(self, index)` gives the input."""

    def __init__(self, get=lambda self, index: TABLE[index], **attributes):
        self.get = get
        vars(self).update(attributes)

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return self.get(self, index), index


class Stream(IterableDataset):
    """`rows(self, worker, workers)` gives the samples."""

    def __init__(self, rows, **attributes):
        self.rows = rows
        vars(self).update(attributes)

    def __iter__(self):
        info = get_worker_info()
        return iter(self.rows(self, *((info.id, info.num_workers) if info else (0, 1))))


def shuffled(dataset, **options):
    return DataLoader(dataset, batch_size=4, shuffle=True, **options)


def streamed(rows, **attributes):
    return DataLoader(Stream(rows, **attributes), batch_size=4)


def rows_of(indices, noise=0.0):
    return ((TABLE[index] + noise * torch.randn(8) if noise else TABLE[index], int(index)) for index in indices)


def records():
    file = tempfile.NamedTemporaryFile(buffering=0)  # noqa: SIM115
    file.write(TABLE.numpy().tobytes() * 2)
    return file


def read_record(self, index):
    self.file.seek(32 * index)
    time.sleep(self.wait_s)
    return torch.frombuffer(bytearray(self.file.read(32)), dtype=torch.float32)


def noisy(self, index):
    return TABLE[index] + torch.tensor(self.rng.normal(size=8))


# With workers, these train on other data.


def shared_offset():
    train(shuffled(Items(read_record, file=records(), wait_s=0.003)))


def shared_offset_rarely_wrong():
    train(shuffled(Items(read_record, file=records(), wait_s=0)))


def shared_offset_in_validation():
    train(shuffled(Items()), validation=DataLoader(Items(read_record, file=records(), wait_s=0.003), 4))


def shared_offset_in_late_validation():
    validation = DataLoader(Items(read_record, file=records(), wait_s=0.003), 4)
    train(shuffled(Items()), epochs=5)
    train([], epochs=1, validation=validation)


def copied_generator():
    train(shuffled(Items(noisy, rng=np.random.default_rng(0))))


def copied_module_generator():
    train(shuffled(Items(lambda self, index: TABLE[index] + torch.tensor(MODULE_RNG.normal(size=8)))))


def copied_torch_generator():
    train(shuffled(Items(lambda self, index: torch.randn(8, generator=self.rng), rng=torch.Generator())))


def one_seed_for_all_workers():
    dataset = Items(lambda self, index: TABLE[index] + torch.tensor(np.random.randn(8)))
    train(shuffled(dataset, worker_init_fn=lambda worker: np.random.seed(0)))


def counts_its_reads():
    def harder_each_time(self, index):
        self.reads += 1
        return TABLE[index] * (1 + self.reads / 100)

    train(shuffled(Items(harder_each_time, reads=0)))


def curriculum_in_each_step():
    dataset = Items(lambda self, index: TABLE[index] * self.scale, scale=1.0)
    train(shuffled(dataset), each_step=lambda number: setattr(dataset, "scale", 1 + number / 10))


def persistent_workers_miss_the_epoch():
    dataset = Items(lambda self, index: TABLE[index] + self.epoch, epoch=0)
    train(shuffled(dataset, num_workers=1), each_epoch=lambda epoch: setattr(dataset, "epoch", epoch))


def stream_not_sharded():
    train(streamed(lambda self, worker, workers: rows_of(range(SIZE))))


def endless_stream_not_sharded():
    train(streamed(lambda self, worker, workers: ((TABLE[n % SIZE] + n / 1e4, n) for n in range(10**9))))


def augmented_stream_not_sharded():
    train(streamed(lambda self, worker, workers: rows_of(range(SIZE), noise=0.1)))


def stream_shuffled_in_each_worker():
    train(streamed(lambda self, worker, workers: rows_of(torch.randperm(SIZE)[worker::workers])))


def stream_sharded_for_four():
    train(streamed(lambda self, worker, workers: rows_of(range(worker, SIZE, 1 if workers == 1 else 4))))


def stream_with_labels_not_sharded():
    train(streamed(lambda self, worker, workers: zip(TABLE[worker::workers], range(SIZE), strict=False)))


def replay_buffer():
    def endless(self, worker, workers):
        while True:
            yield random.choice(self.memory)

    memory = list(rows_of(range(SIZE)))
    train(streamed(endless, memory=memory), each_step=lambda number: memory.append((torch.randn(8), number)))


# With workers, these train on the same data.


def plain():
    train(shuffled(Items()), validation=DataLoader(Items(), 4))


def accumulating():
    train(DataLoader(Items(), 1, shuffle=True), accumulate=4)


def global_generators():
    train(shuffled(Items(lambda self, index: TABLE[index] * random.random() + np.random.rand() + torch.rand(8))))


def unseeded_generator():
    train(shuffled(Items(lambda self, index: TABLE[index] + torch.tensor(np.random.default_rng().normal(size=8)))))


def generator_seeded_in_each_worker():
    def reseed(worker):
        info = get_worker_info()
        info.dataset.rng = np.random.default_rng(info.seed)

    train(shuffled(Items(noisy, rng=np.random.default_rng()), worker_init_fn=reseed))


def file_opened_in_each_worker():
    def reopen(worker):
        get_worker_info().dataset.file = open(file.name, "rb", buffering=0)  # noqa: SIM115

    file = records()
    train(shuffled(Items(read_record, file=file, wait_s=0.001), worker_init_fn=reopen))


def file_read_by_position():
    def read(self, index):
        return torch.frombuffer(bytearray(os.pread(self.file.fileno(), 32, 32 * index)), dtype=torch.float32)

    train(shuffled(Items(read, file=records())))


def cached():
    train(shuffled(Items(lambda self, index: self.cache.setdefault(index, TABLE[index] * 2), cache={})))


def epoch_set_between_epochs():
    dataset = Items(lambda self, index: TABLE[index] + self.epoch, epoch=0)
    train(shuffled(dataset), each_epoch=lambda epoch: setattr(dataset, "epoch", epoch))


def epoch_in_shared_memory():
    dataset = Items(lambda self, index: TABLE[index] + self.epoch.value, epoch=multiprocessing.Value("i", 0))
    train(shuffled(dataset, num_workers=1), each_epoch=lambda epoch: setattr(dataset.epoch, "value", epoch))


def own_workers_and_generator():
    train(shuffled(Items(), num_workers=1, persistent_workers=True, generator=torch.Generator().manual_seed(1)))


def weighted_sampler_and_mixup():
    def mixup(rows):
        x, y = torch.utils.data.default_collate(rows)
        return x.lerp(x.flip(0), np.random.beta(1, 1)), y

    train(DataLoader(Items(), 4, sampler=WeightedRandomSampler(torch.rand(SIZE), SIZE), collate_fn=mixup))


def torchvision_transforms():
    from torchvision import datasets, transforms as T

    steps = [T.RandomResizedCrop(8), T.RandomHorizontalFlip(), T.ColorJitter(0.4, 0.4), T.RandAugment(), T.ToTensor()]
    images = datasets.FakeData(SIZE, (3, 16, 16), 4, T.Compose([*steps, T.RandomErasing()]))
    train(shuffled(images), model=nn.Sequential(nn.Conv2d(3, 4, 8), nn.Flatten()))


def sharded_stream():
    train(streamed(lambda self, worker, workers: rows_of(range(worker, SIZE, workers))))


def stream_sharded_in_blocks():
    def blocks(self, worker, workers):
        return rows_of(np.array_split(np.arange(SIZE - 3), workers)[worker])

    train(DataLoader(Stream(blocks), batch_size=8, drop_last=True))


def augmented_sharded_stream():
    train(streamed(lambda self, worker, workers: rows_of(range(worker, SIZE, workers), noise=0.1)))


def endless_sharded_stream():
    train(
        streamed(lambda self, worker, workers: ((TABLE[n % SIZE] + n / 1e4, n) for n in range(worker, 10**9, workers)))
    )


def endless_random_stream():
    train(streamed(lambda self, worker, workers: rows_of(random.randrange(SIZE) for _ in range(10**9))))


def _hugging_face():
    import datasets

    return datasets.Dataset.from_dict({"x": TABLE.tolist(), "y": list(range(SIZE))})


def hugging_face_dataset():
    train(shuffled(_hugging_face().with_format("torch")))


def hugging_face_stream():
    dataset = _hugging_face().to_iterable_dataset(num_shards=4).shuffle(seed=0, buffer_size=16).with_format("torch")
    train(DataLoader(dataset, 4), each_epoch=dataset.set_epoch)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
