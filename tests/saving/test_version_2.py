"""The files under version_2/ are never written again: every release must read them as they are.

These tests use only the names that the manual shows.
"""

import shutil
import warnings
from pathlib import Path

import pytest
import torch

import ipukeras as ik
from tests.saving.version_2 import make, runs
from tests.support.old_files import assert_agree, snapshot, unpack

CLOSE = {"rtol": 1e-3, "atol": 1e-4}  # another machine wrote them
ROUGH = {"rtol": 2e-2, "atol": 5e-3}  # and rounded its float16 products in its own way
SLOW = {"jit_compiled", "sharded_optimizer", "pipeline"}
UPDATES_LEFT = {"defaults": 10, "logged": 3, "second_fit": 2}  # for the others, 7


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    unpack(make.ARCHIVE, found := tmp_path_factory.mktemp("version_2"))
    return found


@pytest.fixture(scope="module")
def recorded(folder):
    return torch.load(folder / "recorded.pt")


@pytest.fixture
def saved(folder, recorded):
    shutil.copytree(folder / "saved", "saved")
    return recorded["saved"]


@pytest.fixture(autouse=True)
def nothing_is_lost_or_changed():
    """The warnings with which a file opens only in part, or a run goes on in another way."""
    warnings.filterwarnings("error", ".*(files hold no code|Since the backup)")
    warnings.filterwarnings("ignore", "Resuming replays")


def tolerance(name):
    return ROUGH if name == "loss_scale" else CLOSE


@pytest.mark.parametrize("name", runs.SAVED)
def test_a_saved_model_opens_whole_and_trains_on_as_it_did(name, saved):
    model = runs.opened(name)
    assert_agree(snapshot(model), saved[name]["saved"])
    model.save("again.pt")
    assert torch.load("again.pt")["epoch"] == 2
    assert_agree(snapshot(runs.gone_on(name, model)), saved[name]["next"], **tolerance(name))


@pytest.mark.parametrize(
    "file",
    [
        *(f"{name}{suffix}" for name in make.WEIGHTS for suffix in (".safetensors", ".pt")),
        *("lora", "lora.pt", "lora/adapter_model.safetensors", "transformers/model.safetensors"),
    ],
)
def test_weights_load(file, saved):
    name = Path(Path(file).parts[0]).stem
    model = ik.Model(runs.SAVED[name][0](7))
    model.load_weights(f"saved/{file}")
    assert_agree(model.module.state_dict(), saved[name]["saved"]["weights"])


@pytest.mark.parametrize("suffix", [".safetensors", ".pt"])
def test_a_file_without_its_base_refuses_another(suffix, saved):
    with pytest.raises(ValueError, match="another base"):
        ik.Model(runs.with_base(7, is_fixed=False)).load_weights(f"saved/trainable_only{suffix}")


@pytest.mark.parametrize("name", make.PRETRAINED)
def test_a_pretrained_folder_opens_in_its_library_and_may_be_written_again(name, saved):
    import peft
    import transformers

    if name == "lora":
        module = peft.PeftModel.from_pretrained(runs.fixed(runs.llama(7)), "saved/lora")
    else:
        module = transformers.AutoModelForCausalLM.from_pretrained("saved/transformers")
    assert_agree(module.state_dict(), saved[name]["saved"]["weights"])
    ik.Model(module).save_pretrained(f"saved/{name}")  # refused, unless it is known to be ours


def resumed(name, folder):
    """The model, and how many updates it has made."""
    shutil.copytree(folder / "backups" / name, ".", dirs_exist_ok=True)
    updates = []
    counter = ik.callbacks.LambdaCallback(on_train_batch_end=lambda *_: updates.append(None))
    return runs.BACKED_UP[name](7, counter), len(updates)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n in SLOW)) for n in runs.BACKED_UP]
)
def test_a_backup_resumes_to_where_the_unbroken_run_ended(name, folder, recorded):
    model, updates = resumed(name, folder)
    assert updates == UPDATES_LEFT.get(name, 7)
    assert_agree(snapshot(model), recorded["backups"][name]["unbroken"], **tolerance(name))
    assert list(Path().glob("backup/*")) == []


def test_the_logs_and_the_best_files_go_on(folder, recorded):
    resumed("logged", folder)
    assert_agree(make.logged_files(), recorded["backups"]["logged"]["files"], **CLOSE)


@pytest.mark.parametrize("is_damaged", [False, True])
def test_either_backup_resumes_with_no_batch_hook(is_damaged, folder, recorded):
    shutil.copytree(folder / "backups/plain", ".", dirs_exist_ok=True)
    if is_damaged:
        Path("backup/backup.pt").write_bytes(Path("backup/backup.pt").read_bytes()[:-99])
        warnings.filterwarnings("ignore", ".*Resuming from the backup before it")
    assert_agree(snapshot(runs.plain(7)), recorded["backups"]["plain"]["unbroken"], **CLOSE)


def test_a_backup_still_refuses_another_fit(folder):
    shutil.copytree(folder / "backups/moving_average", ".", dirs_exist_ok=True)
    with pytest.raises(ValueError, match="another fit"):
        runs.resumable(runs.compiled(runs.network(7), learning_rate=0.5), [])


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("moving_average", lambda: runs.network(7)),
        ("frozen_base", lambda: runs.with_base(7, is_fixed=False)),
        ("replicas_on_arrays", lambda: runs.with_biases(7)[:4]),
        ("sharded_optimizer", lambda: runs.with_biases(7)[:4]),
        ("own_step", lambda: runs.Distiller(7)),
        ("language_model", lambda: None),
    ],
)
def test_a_backup_opens_as_a_model(name, module, folder, recorded):
    file = folder / "backups" / name / "backup/backup.pt"
    stored, model = torch.load(file), ik.load_model(file, module())
    assert stored["format_version"] == 2
    weights = stored["model_state_dict"]
    if name == "frozen_base":
        weights = recorded["backups"][name]["unbroken"]["weights"] | weights
    assert_agree(model.module.state_dict(), weights)
    assert_agree(model.optimizer.state_dict()["state"], stored["optimizer_state_dict"]["state"])
    assert model.history.history == stored["history"]["history"]
