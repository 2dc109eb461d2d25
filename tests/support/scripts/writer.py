"""Writes in every way that training scripts do, reads each write back, and then trains."""

import json
import logging
import os
import pickle
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import h5py
import mlflow
import numpy as np
import pyarrow
import torch
from pyarrow import parquet
from safetensors.torch import load_file, save_file

outside, every_program = Path(sys.argv[1]), sys.argv[2] == "all"
weights = {"weight": torch.ones(2)}
for folder in (Path("out"), Path("linked"), outside):
    assert (folder / "log.txt").read_text() == "old\n" or folder == outside  # It is where `linked` leads.
    (folder / "log.txt").write_text("old\n")
    logging.basicConfig(filename=folder / "log.txt", format="%(message)s", force=True)
    logging.warning("new")
    assert (folder / "log.txt").read_text() == "old\nnew\n"

    (folder / "step").mkdir(exist_ok=True)
    torch.save(weights, folder / "step/partial.pt")
    os.replace(folder / "step/partial.pt", folder / "last.pt")
    assert torch.load(folder / "last.pt", mmap=True)["weight"].sum() == 2
    save_file(weights, folder / "model.safetensors")
    assert load_file(folder / "model.safetensors")["weight"].sum() == 2
    np.save(folder / "array.npy", np.ones(3))
    assert np.load(folder / "array.npy", mmap_mode="r").sum() == 3
    with h5py.File(folder / "weights.h5", "w") as file:
        file["x"] = [4]
    with h5py.File(folder / "weights.h5") as file:
        assert file["x"][0] == 4
    with sqlite3.connect(folder / "study.db") as database:
        database.execute("create table if not exists trials (x)")
    child = [sys.executable, "-c", "open('../child.json', 'w').write('5')"]
    subprocess.run(child, check=True, cwd=folder / "step", env={"PYTHONPATH": "theirs"})
    assert json.loads((folder / "child.json").read_text()) == 5
    shutil.rmtree(folder / "step")
    if every_program:
        subprocess.run("echo shell >> log.txt; chmod 400 last.pt; rm -f last.pt", shell=True, check=True, cwd=folder)
        assert (folder / "log.txt").read_text().endswith("shell\n") and not (folder / "last.pt").exists()
        parquet.write_table(pyarrow.table({"x": [6]}), folder / "rows.parquet")
        assert parquet.read_table(folder.absolute() / "rows.parquet")["x"].to_pylist() == [6]
assert pickle.loads(pickle.dumps([open, os.stat, os.replace])) == [open, os.stat, os.replace]
os.rename("out", "out.before")

mlflow.set_tracking_uri(f"sqlite:///{outside}/theirs.db")
mlflow.log_metric("loss", 1.0)
# A helper that leaves the process group, and is adopted when its parent ends.
subprocess.run(["sh", "-c", "setsid sleep 600 &"], check=True)

model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
while True:
    model(torch.ones(4, 2)).sum().backward()
    optimizer.step()
