"""A training script that gets killed. Each line of input starts it in a new process.

Those are forked, since importing torch takes longer than the training.
"""

import json
import os
import signal
import sys
import time
import traceback
from pathlib import Path

import torch

import ipukeras as ik
from tests.support import files


def kill_in_update(step, number):
    """The schedule is consulted inside the update, and it needs no hook that changes the loop."""
    schedule = ik.schedules.CosineDecay(0.05, 20, warmup_steps=3)
    asked = [None]

    def rate(updates):
        asked.append(updates)
        if updates == step and asked[-2] == step - 1:  # not when fit looks ahead
            os.killpg(0, number)
            time.sleep(0.1)  # for a loader's workers to die of it
        return schedule(updates)

    return rate


def kill_in_save(count):
    save, calls = torch.save, []

    def half_a_save(content, file):
        calls.append(None)
        save(content, file)
        if len(calls) == count:
            file.finish()
            file._file.truncate(file._file.tell() // 2)
            os.killpg(0, signal.SIGKILL)

    torch.save = half_a_save


def kill_between_renames():
    replace = Path.replace

    def replace_and_die(path, target):
        replace(path, target)
        if Path(target).name == "previous.pt":
            os.killpg(0, signal.SIGKILL)

    Path.replace = replace_and_die


def train(
    folder, jit, seed=None, step=None, number=None, save=None, rename=False, workers=0, arrays=False
):
    os.makedirs(folder, exist_ok=True)
    os.chdir(folder)
    torch.manual_seed(os.getpid() if seed is None else seed)
    model = ik.Model(files.network(seed=None))
    rate = kill_in_update(step, number)
    model.compile("adamw", "crossentropy", ["accuracy"], learning_rate=rate, jit_compile=jit)
    if save:
        kill_in_save(save)
    if rename:
        kill_between_renames()
    callbacks = [
        ik.callbacks.BackupAndRestore("backup", save_freq=3),
        ik.callbacks.CSVLogger("log.csv"),
        ik.callbacks.TensorBoard("logs", update_freq=2),
    ]
    validation = None if jit else files.arrays(11, seed=2)
    data = files.arrays() if arrays else [files.Augmented(workers)]
    history = files.fit(model, *callbacks, epochs=4, data=data, validation_data=validation)
    result = {
        "weights": model.module.state_dict(),
        "optimizer": model.optimizer.state_dict()["state"],
        "history": history.history,
        "was_compiled": bool(model._state.setup.runner.jit.compilations),
    }
    model.save_weights("weights.safetensors")
    torch.save(result, "result.pt")


def run_as_script(options):
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.dup2(2, 1)
    try:
        train(**options)
    except KeyboardInterrupt:
        return 130
    except SystemExit as request:
        return request.code
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def main():
    import torch.utils.tensorboard

    import ipukeras.saving.backups  # noqa: F401

    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)])  # the first one imports much of torch
    for line in sys.stdin:
        if (child := os.fork()) == 0:
            os._exit(run_as_script(json.loads(line)))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


if __name__ == "__main__":
    main()
