"""Small versions of well-known training methods: `python methods.py NAME`."""

import copy
import random
import sys
import tempfile
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from data import SIZE, TABLE, Items, rows_of, shuffled, streamed, train as train_on
from torch import nn
from torch.utils.data import DataLoader

from models import STEPS, Calls, convnet, images, language_model, mlp, tokens, train, vectors

# A setting makes these train something else.


def augmentation_ends_in_a_later_epoch():
    dataset = Items(lambda self, index: TABLE[index] + self.noise * torch.randn(8), noise=1.0)
    loader = shuffled(dataset, num_workers=1)
    train_on(loader, epochs=10, each_epoch=lambda epoch: setattr(dataset, "noise", float(epoch < 7)))


def vocabulary_grows_as_it_is_read():
    dataset = Items(lambda self, index: TABLE[self.ids.setdefault(f"word{index % 50}", len(self.ids))], ids={})
    train_on(shuffled(dataset))


def stream_keeps_its_position():
    def onwards(self, worker, workers):
        for _ in range(worker, 400, workers):
            self.position += workers
            yield TABLE[(self.position + worker) % SIZE] + (self.position + worker) / 1e3 + torch.randn(8) / 10, 1

    train_on(streamed(onwards, position=0))


def stream_augments_with_its_own_generator():
    def endless(self, worker, workers):
        for number in range(worker, 10**9, workers):
            yield TABLE[number % SIZE] + torch.tensor(self.rng.normal(size=8)), number

    train_on(streamed(endless, rng=np.random.default_rng(0)), epochs=1)


def keypoints_in_pixels():
    def run(self, x):
        return self.body(x).softmax(-1) @ self.pixels

    model = Calls(run, {"pixels": 3000 + torch.arange(16.0)}, body=mlp())
    train(model, lambda: ((x := torch.randn(16, 16)), 3007 + 3 * x[:, 0].tanh()))


def time_stamps_beside_a_backbone():
    def run(self, x, seconds):
        return self.backbone(x) + self.head(torch.sin(seconds[:, None] @ self.rates).float())

    def batch():
        return (pair := images())[0], 20_000 + 100 * torch.rand(16), pair[1]

    model = Calls(run, {"rates": torch.logspace(0, -1, 8)[None]}, backbone=convnet(), head=nn.Linear(8, 10))
    nn.init.zeros_(model.head.weight)
    train(model, batch, F.cross_entropy, torch.optim.AdamW(model.parameters(), 1e-3))


def orthogonal_gradients_after_a_warm_up():
    def orthogonalize():
        if optimizer.state and optimizer.state[model[0].weight]["step"] >= 40:
            model[0].weight.grad = torch.linalg.qr(model[0].weight.grad).Q

    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    train(model, vectors(), optimizer=optimizer, before_update=orthogonalize)


def blocks_track_a_range_for_quantizing():
    def run(self, x):
        self.largest = 0.99 * self.largest + 0.01 * x.detach().abs().max()
        return x + self.body(x)

    train(nn.Sequential(*(Calls(run, body=mlp(), largest=torch.zeros(())) for _ in range(2))), vectors())


def blocks_drop_with_their_own_generator():
    def run(self, x):
        return x + self.body(x) * (torch.rand(len(x), 1, generator=self.rng) > 0.1)

    train(nn.Sequential(*(Calls(run, body=mlp(), rng=torch.Generator()) for _ in range(2))), vectors())


def teacher_pass_before_backward():
    """The blocks are still in eval mode when they are recomputed, so they lose their dropout."""

    def block():
        return Calls(lambda self, x: x + self.body(x) * self.drop(torch.ones_like(x)), body=mlp(), drop=nn.Dropout(0.5))

    model, batch = nn.Sequential(block(), block()), vectors()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(STEPS):
        x, y = batch()
        output = model.train()(x)
        with torch.no_grad():
            target = model.eval()(x)
        optimizer.zero_grad()
        (F.mse_loss(output, y) + F.mse_loss(output, target)).backward()
        optimizer.step()


def _counting(self, index):
    self.tally[index % 4] += 1
    return TABLE[index]


def classes_weighted_by_what_was_read():
    def reweight(epoch):
        if epoch >= 3:
            model[-1].bias.data += torch.tensor(dataset.tally).log()

    dataset, model = Items(_counting, tally=[1] * 4), mlp(8, 4)
    train_on(shuffled(dataset), epochs=5, each_epoch=reweight, model=model)


def _temperatures(loss):
    model = nn.Linear(16, 2)
    batch = lambda: ((x := torch.randn(16, 16)), x[:, :2] / 2 + torch.tensor([0, 290]))  # noqa: E731
    train(model, batch, loss, torch.optim.SGD(model.parameters(), 0.01))


def temperatures_in_kelvin():
    _temperatures(F.mse_loss)


def temperatures_with_a_loss_by_hand():
    _temperatures(lambda output, target: (target - output).square().mean())


def _pruned(prune):
    model = convnet()
    train(model, images, F.cross_entropy, after_update=lambda step: step == 40 and prune(model[0]))


def pruned_late_through_a_flat_view():
    def prune(layer):
        values = layer.weight.detach().ravel()
        values[values.abs() < values.abs().median()] = 0

    _pruned(prune)


# These train the same with each setting.


def pruned_late_and_written_back():
    def prune(layer):
        values = layer.weight.detach().ravel()
        values[values.abs() < values.abs().median()] = 0
        layer.weight.data.copy_(values.view_as(layer.weight))

    _pruned(prune)


def temperatures_with_the_mean_added_in_float32():
    _temperatures(lambda output, target: F.mse_loss(output.float() + torch.tensor([0, 290]), target))


def cache_whose_size_is_printed():
    dataset = Items(lambda self, index: self.kept.setdefault(index, TABLE[index]), kept={})
    train_on(shuffled(dataset), each_epoch=lambda epoch: print(len(dataset.kept)))


def weights_in_one_flat_vector():
    def gather():
        flat.grad = torch.cat([each.grad.reshape(-1) for each in model.parameters()])
        model.zero_grad()

    model = convnet()
    flat = nn.Parameter(nn.utils.parameters_to_vector(model.parameters()).detach())
    nn.utils.vector_to_parameters(flat.data, model.parameters())
    train(model, images, F.cross_entropy, torch.optim.SGD([flat], 0.05), gather)


def paired_transforms_and_a_lazy_file():
    def read(self, index):
        if self.rows is None:
            self.rows = np.load(file.name, mmap_mode="r")
        self.reads += 1
        torch.manual_seed(random.randrange(2**31))
        return torch.tensor(self.rows[index]) + scale(index % 4) * torch.randn(8)

    scale = cache(lambda kind: 0.1 * kind)
    with tempfile.NamedTemporaryFile(suffix=".npy") as file:
        np.save(file.name, TABLE.numpy())
        train_on(shuffled(Items(read, rows=None, reads=0)))


def batches_by_length():
    class Buckets:
        def __iter__(self):
            batches = np.arange(SIZE).reshape(-1, 4).tolist()
            random.shuffle(batches)
            return iter(batches)

    train_on(DataLoader(Items(), batch_sampler=Buckets(), num_workers=1))


def stream_with_a_shuffle_buffer():
    def mixed(self, worker, workers):
        held = []
        for row in rows_of(range(worker, SIZE, workers)):
            held.append(row)
            if len(held) > 16:
                yield held.pop(random.randrange(len(held)))
        yield from held

    train_on(streamed(mixed))


def diffusion():
    def block():
        layers = [nn.GroupNorm(4, 16), nn.SiLU(), nn.Conv2d(16, 16, 3, padding=1)]
        for weight in layers[-1].parameters():
            nn.init.zeros_(weight)
        return Calls(lambda self, x, time: x + self.body(x + time), body=nn.Sequential(*layers))

    def run(self, x, step):
        x, time = self.first(x), self.time(torch.sin(step[:, None] * torch.logspace(0, -3, 16)))[..., None, None]
        for each in self.blocks:
            x = each(x, time)
        return self.last(x)

    def batch():
        step, noise = torch.randint(1000, (8,)), torch.randn(8, 3, 8, 8)
        return noise.lerp(torch.rand(8, 3, 8, 8), step.view(-1, 1, 1, 1) / 1000), step, noise

    blocks = nn.ModuleList([block(), block()])
    model = Calls(run, first=nn.Conv2d(3, 16, 1), time=mlp(), blocks=blocks, last=nn.Conv2d(16, 3, 3, padding=1))
    average = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn())
    optimizer = torch.optim.AdamW(model.parameters(), 2e-4)
    train(model, batch, optimizer=optimizer, after_update=lambda step: average.update_parameters(model))


def gradient_penalty():
    generator, critic, real = mlp(), mlp(outputs=1), vectors()
    optimizers = [torch.optim.Adam(each.parameters(), 1e-4, betas=(0.0, 0.9)) for each in (critic, generator)]
    for step in range(STEPS):
        x, fake = real()[1], generator(torch.randn(16, 16)).detach()
        between = x.lerp(fake, torch.rand(16, 1)).requires_grad_()
        (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        optimizers[0].zero_grad()
        (critic(fake).mean() - critic(x).mean() + 10 * (slope.norm(dim=1) - 1).square().mean()).backward()
        optimizers[0].step()
        if step % 3 == 2:
            optimizers[1].zero_grad()
            (-critic(generator(torch.randn(16, 16))).mean()).backward()
            optimizers[1].step()


def q_learning():
    model, state, memory = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 4)), torch.zeros(8), []
    target, optimizer = copy.deepcopy(model), torch.optim.Adam(model.parameters(), 1e-3)
    for step in range(32 + STEPS):
        with torch.no_grad():
            action = random.randrange(4) if random.random() < 0.5 else int(model(state).argmax())
        after = 0.8 * state + TABLE[action] / 2
        memory.append((state, torch.tensor([action]), -after.square().mean(), after))
        state = after
        if step >= 32:
            before, actions, rewards, later = map(torch.stack, zip(*random.sample(memory, 32), strict=True))
            with torch.no_grad():
                wanted = rewards + 0.99 * target(later).amax(1)
            optimizer.zero_grad()
            F.smooth_l1_loss(model(before).gather(1, actions)[:, 0], wanted).backward()
            optimizer.step()
        if step % 10 == 0:
            target.load_state_dict(model.state_dict())


def mixture_of_experts():
    def run(self, x):
        weights, chosen = self.router(x).softmax(-1).topk(2)
        result = x.float().clone()
        for number, expert in enumerate(self.experts):
            rows, place = torch.where(chosen == number)
            result = result.index_add(0, rows, (expert(x[rows]) * weights[rows, place, None]).float())
        return result

    blocks = (Calls(run, router=nn.Linear(16, 8), experts=nn.ModuleList(mlp() for _ in range(8))) for _ in range(2))
    model = nn.Sequential(*blocks)
    train(model, vectors(), optimizer=torch.optim.AdamW(model.parameters(), 1e-3))


def contrastive():
    def loss(output, target):
        first, second = F.normalize(output).chunk(2)
        return F.cross_entropy(first @ second.T / 0.07, target)

    train(convnet(), lambda: (images()[0].repeat(2, 1, 1, 1) + torch.randn(32, 3, 16, 16) / 2, torch.arange(16)), loss)


def low_rank_adapters():
    model = language_model().requires_grad_(False)
    for block in model.blocks:
        down, up = nn.Linear(32, 4, bias=False), nn.Linear(4, 64, bias=False)
        nn.init.zeros_(up.weight)
        block.linear1 = Calls(
            lambda self, x: self.base(x) + self.up(self.down(x)), base=block.linear1, down=down, up=up
        )
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-3)
    train(model, tokens, F.cross_entropy, optimizer)


def noise_and_stochastic_depth():
    def run(self, x):
        y = self.body(x)
        y = y + 0.1 * y.new_empty(y.shape).normal_()
        return x + y * y.new_empty(len(y), 1, 1, 1).bernoulli_(0.8)

    blocks = (Calls(run, body=nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.LeakyReLU(0.2))) for _ in range(2))
    model = nn.Sequential(nn.Conv2d(3, 8, 4, 4), *blocks, nn.Flatten(), nn.Linear(128, 10))
    train(model, images, F.cross_entropy, torch.optim.SGD(model.parameters(), 0.01, momentum=0.9))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
