"""A whole training, which times its own start-up, steps, validation, checkpoints and closing work."""

import tempfile
import zlib

import meter
import torch
import torch.nn.functional as F
from parts import mlp
from torch import nn
from torch.utils.data import DataLoader

EPOCHS = 5


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(300_000, 256).requires_grad_(False), mlp(256, 1024, 1024, 10)

    def forward(self, words):
        return self.head(self.embed(words).mean(1))


def batches(count):
    words = torch.randint(300_000, (256 * count, 8))
    return DataLoader(torch.utils.data.TensorDataset(words, words[:, 0] % 10), batch_size=256)


@torch.no_grad()
def accuracy(model, loader):
    model.eval()
    right = sum((model(inputs).argmax(1) == labels).sum().item() for inputs, labels in loader)
    model.train()
    return right / len(loader.dataset)


def main():
    model, loader, held_out = Tagger(), batches(meter.STEPS // EPOCHS), batches(meter.STEPS // 4)
    optimizer = torch.optim.SGD(model.head.parameters(), lr=0.01)
    with tempfile.TemporaryDirectory() as folder:
        for epoch in range(EPOCHS):
            meter.start()
            for inputs, labels in loader:
                loss = F.cross_entropy(model(inputs), labels)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                meter.step()
            with meter.timed("validation"):
                print(f"epoch {epoch}: accuracy {accuracy(model, held_out):.3f}")
            with meter.timed("checkpoints"):
                torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, f"{folder}/last.pt")
    with meter.timed("other"):
        exported = zlib.compress(model.embed.weight[:50_000].numpy())
        print(f"The commonest words take {len(exported):,} bytes")


if __name__ == "__main__":
    main()
