import json
import os
import re
import subprocess
import sys

import pytest
import torch

import torchshards as ts

from support import DATA, ROOT, sample_texts, torchrun

pytestmark = pytest.mark.slow


def run(name, *arguments, **variables):
    command = [sys.executable, ROOT / "examples" / name, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_demo_learns_and_resumes_offline(tmp_path):
    output = run("demo.py", "--seconds=1", HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path))
    assert "uses bytes" in output and "exactly the batch" in output and "M tokens/s" in output
    first, last = map(float, re.search(r"loss (\S+) -> (\S+)", output).groups())
    assert last < first - 1


def test_tinystories_from_local_files(tmp_path, gpt2):
    files = DATA / "padded_rows"
    output = run(
        "tinystories.py",
        tmp_path,
        "--train",
        files / "train.txt",
        "--validation",
        files / "val.txt",
    )
    assert output.count("a batch of [32, ") == 2
    assert output.splitlines()[-1].strip() in " ".join((files / "val.txt").read_text().split())


@pytest.mark.torchrun
@pytest.mark.parametrize("name", ["ddp", "tensor_parallel", "with_lightning", "with_accelerate"])
def test_a_killed_trainer_resumes_on_the_batches_of_an_unbroken_run(tmp_path, name):
    corpora = {
        f"c{n}": ts.prepare(iter(sample_texts(30 * n, n)), tmp_path / f"c{n}", "bytes")
        for n in (1, 2)
    }
    job = [
        ROOT / f"examples/trainers/{name}.py",
        *(tmp_path / c for c in corpora),
        "--folder",
        tmp_path / "run",
    ]
    killed = torchrun(2, *job, "--die-at", 6)
    assert "SIGKILL" in killed.stderr, killed.stderr
    resumed = torchrun(2, *job)
    assert resumed.returncode == 0, resumed.stderr

    mix = ts.Mix({key: corpus.windows(16) for key, corpus in corpora.items()})
    for rank in range(2):
        place = {"world_size": 1} if name == "tensor_parallel" else {"rank": rank, "world_size": 2}
        unbroken = zip(
            range(12), ts.Loader(mix, 4, fields=["source_ids", "row_ids"], **place), strict=False
        )
        steps = [{"step": s, "rows": torch.stack([*b.values()], 1).tolist()} for s, b in unbroken]
        log = (tmp_path / f"run/rank-{rank}.jsonl").read_text().splitlines()
        assert list(map(json.loads, log)) == steps[:6] + steps[4:]


def test_lightning_with_an_endless_loader_is_warned_of_the_batch_that_it_takes_early():
    import lightning

    loader = ts.Loader(ts.from_tokens([range(64)]).windows(4), 2, epochs=None)

    class Model(lightning.LightningModule):
        def training_step(self, batch):
            assert loader.step == 2

        def configure_optimizers(self):
            return torch.optim.SGD([torch.zeros(1, requires_grad=True)])

    trainer = lightning.Trainer(accelerator="cpu", max_steps=1, barebones=True)
    with pytest.warns(Warning) as caught:
        trainer.fit(Model(), loader)
    assert any("every resume would lose one" in str(warning.message) for warning in caught)


def test_the_forecaster_learns(tmp_path):
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", run("forecasting.py", tmp_path))]
    assert losses[-1] < losses[0] / 2


def test_the_student_learns_from_its_teacher(tmp_path):
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", run("distillation.py", tmp_path))]
    assert losses[-1] < losses[0] / 20
