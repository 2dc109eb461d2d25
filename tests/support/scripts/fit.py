"""Keras's `fit` on a slow dataset. With an argument it profiles itself."""

import sys
import time

import keras
import numpy as np


class Slow(keras.utils.PyDataset):
    def __init__(self, batches, batch_s):
        super().__init__()
        self.batches, self.batch_s = batches, batch_s

    def __len__(self):
        return self.batches

    def __getitem__(self, index):
        time.sleep(self.batch_s)
        return np.ones((4, 8), "float32"), np.ones((4, 1), "float32")


callbacks = []
if sys.argv[1:]:
    import profiler_kit

    callbacks.append(profiler_kit.keras_callback("fit", mlflow=False))
model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(8), keras.layers.Dense(1)])
model.compile("adam", "mse")
model.save("best.keras")  # The first save imports TensorFlow, which would outweigh all the steps.
checkpoint = keras.callbacks.ModelCheckpoint("best.keras")
model.fit(Slow(15, 0.03), validation_data=Slow(2, 0.2), epochs=2, verbose=0, callbacks=[checkpoint, *callbacks])
keras.saving.load_model("best.keras")
sys.stdout.write("".join(callback.profiler.summary() for callback in callbacks))
