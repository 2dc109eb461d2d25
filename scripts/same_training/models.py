"""Small trainings with different models and updates: `python models.py NAME`."""

import copy
import random
import sys
import tempfile

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

STEPS = 60


def train(model, batch, loss=F.mse_loss, optimizer=None, before_update=None, after_update=None):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 1e-2)
    for step in range(STEPS):
        *inputs, target = batch()
        optimizer.zero_grad()
        loss(model(*inputs), target).backward()
        if before_update:
            before_update()
        optimizer.step()
        if after_update:
            after_update(step)


def vectors(width=16, outputs=16):
    matrix = torch.randn(width, outputs) / 4
    return lambda: ((x := torch.randn(16, width)), x @ matrix)


def images():
    return torch.randn(16, 3, 16, 16), torch.randint(10, (16,))


def mlp(width=16, outputs=16):
    return nn.Sequential(nn.Linear(width, 64), nn.GELU(), nn.Linear(64, outputs))


class Calls(nn.Module):
    """A module with these layers, whose forward is `function(self, *inputs)`."""

    def __init__(self, function, buffers=None, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)
        for name, buffer in (buffers or {}).items():
            self.register_buffer(name, buffer)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def convnet():
    def block():
        body = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.Dropout2d(0.1))
        return Calls(lambda self, x: x + self.body(x), body=body)

    head = [nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(64, 10)]
    return nn.Sequential(nn.Conv2d(3, 16, 3, 2), block(), block(), *head)


def language_model():
    def run(self, tokens):
        x = self.embed(tokens) + self.position
        for block in self.blocks:
            x = block(x, nn.Transformer.generate_square_subsequent_mask(16), is_causal=True)
        return self.head(self.norm(x)).transpose(1, 2)

    blocks = nn.ModuleList(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True, norm_first=True) for _ in range(2))
    layers = {"embed": nn.Embedding(64, 32), "blocks": blocks, "norm": nn.LayerNorm(32), "head": nn.Linear(32, 64)}
    return Calls(run, position=nn.Parameter(torch.zeros(16, 32)), **layers)


def tokens():
    text = (torch.randint(64, (8, 1)) + torch.arange(17) * 3) % 64
    return text[:, :-1], text[:, 1:]


# A setting makes these train something else.


def _angles(zero):
    def run(self, x):
        angle = (torch.arange(16.0) + 5000)[:, None] @ self.rate
        return self.head(self.embed(x) + self.gate * self.mix(torch.cat([angle.sin(), angle.cos()], -1).float()))

    gate, head = nn.Parameter(torch.full((16,), 1.0 - zero)), nn.Linear(16, 16)
    for weight in head.parameters() if zero else ():
        nn.init.zeros_(weight)
    model = Calls(
        run, {"rate": torch.logspace(0, -1, 8)[None]}, embed=nn.Linear(16, 16), mix=mlp(), head=head, gate=gate
    )
    target = torch.randn(16, 16)
    train(model, lambda: (torch.randn(16, 16), target))


def position_angles():
    _angles(zero=False)


def position_angles_behind_zeros():
    _angles(zero=True)


def distances_by_product():
    def run(self, x):
        squares = x.square().sum(1, keepdim=True)
        return self.body(squares + squares.T - 2 * x @ x.T)

    train(Calls(run, body=mlp()), lambda: (30 + torch.randn(16, 4) / 2, torch.randn(16, 16)))


def inputs_with_a_large_offset():
    model = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Linear(16, 16))
    train(model, lambda: (2000 + (x := torch.randn(16, 16)), x))


def targets_with_a_large_offset():
    model = mlp()
    nn.init.constant_(model[-1].bias, 1000)
    train(model, lambda: ((x := torch.randn(16, 16)), 1000 + x))


def beyond_the_range_of_fp16():
    train(Calls(lambda self, x: self.last(self.first(x * 1e5) / 1e5), first=mlp(), last=mlp()), vectors())


def counts_in_the_activations_dtype():
    def run(self, x):
        y = self.body(x)
        self.seen.copy_(self.seen.to(y.dtype) + 1)
        return y

    train(Calls(run, {"seen": torch.full((), 1000.0)}, body=mlp()), vectors())


def gradients_in_another_layout():
    def flatten():
        for weight in model.parameters():
            weight.grad = weight.grad.contiguous()

    model = mlp()
    model[0].weight = nn.Parameter(model[0].weight.detach().T.contiguous().T)
    train(model, vectors(), before_update=flatten)


def writes_through_a_reshape():
    def prune(step):
        weight = model[1].body[0].weight.data
        weight.reshape(16, -1)[:, ::2] = 0

    train(model := convnet(), images, F.cross_entropy, after_update=prune)


def average_through_a_reshape():
    def follow(step):
        average.setdefault("weight", weight.detach().clone()).reshape(-1).lerp_(weight.detach().reshape(-1), 0.1)

    model, average = convnet(), {}
    weight = model[1].body[0].weight
    train(model, images, F.cross_entropy, after_update=follow)


def reads_memory_in_order():
    def run(self, x):
        y = self.conv(x)
        return self.head(y.as_strided((16, 784), (784, 1)))

    train(Calls(run, conv=nn.Conv2d(3, 4, 3), head=nn.Linear(784, 10)), images, F.cross_entropy)


def blocks_count_their_calls():
    def run(self, x):
        self.calls += 1
        return x + self.body(x) * min(1, self.calls / 20)

    train(nn.Sequential(*(Calls(run, body=mlp(), calls=0) for _ in range(2))), vectors())


def blocks_draw_from_python():
    blocks = (Calls(lambda self, x: x + (self.body(x) * random.uniform(0, 2)).tanh(), body=mlp()) for _ in range(2))
    train(nn.Sequential(*blocks), vectors())


def blocks_update_a_large_buffer():
    def run(self, x):
        self.queue.lerp_(x.detach().mean().expand(1 << 16), 0.1)
        return x + self.body(x)

    train(nn.Sequential(*(Calls(run, {"queue": torch.ones(1 << 16)}, body=mlp()) for _ in range(2))), vectors())


def takes_another_path_when_compiled():
    train(
        Calls(lambda self, x: self.layer(x) * (2 - torch.compiler.is_compiling()), layer=nn.Linear(16, 16)), vectors()
    )


# These train the same with each setting.


def classifier():
    model = convnet()
    train(model, images, F.cross_entropy, torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=1e-4))


def classifier_with_averages():
    def follow(step):
        averaged.update_parameters(model)
        for name, value in live.items():
            if value.is_floating_point():
                average[name].lerp_(value, 0.1)

    model = convnet()
    live, averaged = model.state_dict(), torch.optim.swa_utils.AveragedModel(model)
    average = copy.deepcopy(live)
    train(model, images, F.cross_entropy, torch.optim.AdamW(model.parameters()), after_update=follow)


def transformer():
    model = language_model()
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 20)
    clip = lambda: nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # noqa: E731
    train(model, tokens, F.cross_entropy, optimizer, clip, lambda step: warm_up.step())


def own_autocast():
    train(Calls(torch.autocast("cpu")(lambda self, x: self.body(x).float()), body=convnet()), images, F.cross_entropy)


def recurrent():
    layers = {"embed": nn.Embedding(64, 16), "rnn": nn.GRU(16, 32, 2, batch_first=True, dropout=0.2)}
    model = Calls(lambda self, x: self.head(self.rnn(self.embed(x))[0]).mT, head=nn.Linear(32, 64), **layers)
    train(model, tokens, F.cross_entropy)


def autoencoder():
    def run(self, x):
        mean, spread = self.encode(x).chunk(2, 1)
        return self.decode(mean + torch.randn_like(spread) * spread.exp())

    model = Calls(run, encode=nn.Conv2d(3, 8, 4, 4), decode=nn.ConvTranspose2d(4, 3, 4, 4))
    train(model, lambda: ((x := images()[0]), x))


def unseeded_batches():
    rng = np.random.default_rng()
    train(mlp(), lambda: ((x := torch.tensor(rng.normal(size=(16, 16))).float()), x * random.Random().random()))


def spectral_norm():
    def block():
        layer = nn.utils.parametrizations.spectral_norm(nn.Linear(16, 16))
        return Calls(lambda self, x: x + self.layer(x).tanh(), layer=layer)

    train(nn.Sequential(block(), block()), vectors())


def hook_added_later():
    def prune(step):
        if step == 5:
            model.layer.register_forward_hook(lambda layer, inputs, output: output * (torch.arange(16) % 2))

    train(model := Calls(lambda self, x: self.layer(x), layer=nn.Linear(16, 16)), vectors(), after_update=prune)


def updates_by_hand():
    model, batch = convnet(), images
    for _ in range(STEPS):
        x, y = batch()
        F.cross_entropy(model(x), y).backward()
        for weight in model.parameters():
            weight.data -= 0.05 * weight.grad
            weight.grad = None


def gan():
    up = [nn.ConvTranspose2d(8, 16, 4), nn.BatchNorm2d(16), nn.ReLU(), nn.ConvTranspose2d(16, 3, 4, 4), nn.Tanh()]
    down = [nn.Conv2d(3, 16, 4, 4), nn.BatchNorm2d(16), nn.LeakyReLU(0.2), nn.Conv2d(16, 1, 4), nn.Flatten()]
    generator, critic = nn.Sequential(*up), nn.Sequential(*down)
    optimizers = [torch.optim.Adam(each.parameters(), 2e-4, betas=(0.5, 0.999)) for each in (critic, generator)]
    for _ in range(STEPS):
        fake = generator(torch.randn(16, 8, 1, 1))
        optimizers[0].zero_grad()
        (F.softplus(-critic(images()[0].tanh())).mean() + F.softplus(critic(fake.detach())).mean()).backward()
        optimizers[0].step()
        optimizers[1].zero_grad()
        F.softplus(-critic(fake)).mean().backward()
        optimizers[1].step()


def lightning():
    import lightning as L
    from torchvision.models import resnet18

    class Classifier(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = resnet18(num_classes=10)

        def training_step(self, batch, index):
            return F.cross_entropy(self.net(batch[0]), batch[1])

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01, momentum=0.9)

    dataset = TensorDataset(torch.randn(96, 3, 32, 32), torch.randint(10, (96,)))
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    loaders = DataLoader(dataset, 16, shuffle=True), DataLoader(dataset, 48)
    L.Trainer(max_epochs=2, accelerator="cpu", **quiet).fit(Classifier(), *loaders)


def hugging_face_trainer():
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_positions=16, n_embd=32, n_layer=2, n_head=2, use_cache=False))
    rows = [{"input_ids": row, "labels": row} for _ in range(20) for row in tokens()[0]]
    options = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "optim": "adamw_torch"}
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(folder, use_cpu=True, save_strategy="no", disable_tqdm=True, **options)
        Trainer(model, arguments, train_dataset=rows).train()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
