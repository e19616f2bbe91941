import os
import shutil
import time

import pytest
import torch
from runs import FOLDER, LENGTH, RANK, RANKS, RUNS, STEP_ROWS, STEPS, finish, sample_in_the_manual
from titan_on_cpu import IS_0_3
from tokenizers import Tokenizer, models
from torchtitan.trainer import Trainer

import torchshards as ts
from torchshards.integrations.torchtitan import DataLoader


def config_of(run):
    if IS_0_3:
        from torchtitan.models.llama3 import config_registry, model_registry

        config = config_registry.llama3_debugmodel()
        config.model_spec = model_registry("debugmodel", attn_backend="varlen")
        training, model, saving = config.training, config.model_spec.model, config.checkpoint
        training.seq_len, training.local_batch_size = LENGTH, run.batch_size
        training.global_batch_size, config.activation_checkpoint = STEP_ROWS, None
        saving.enable = config.validator.enable = True
    else:
        from torchtitan.components.checkpointer import CheckpointManager
        from torchtitan.components.validator import Validator
        from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel

        config = llama3_debugmodel(LENGTH)
        config.checkpointer, config.validator = CheckpointManager.Config(), Validator.Config()
        training, model, saving = config.training, config.model, config.checkpointer
        training.num_tokens_per_microbatch_per_dp_rank = run.batch_size * LENGTH
        training.num_tokens_per_train_step, config.activation_remat = STEP_ROWS * LENGTH, None
    del model.layers[1:]
    training.steps, training.mixed_precision_param = STEPS, "float32"
    training.disable_cuda_graphs = True
    config.hf_assets_path, config.dump_folder = (
        str(FOLDER / f"tokenizer-{RANK}"),
        str(FOLDER / run.name),
    )
    config.debug.seed, config.metrics.log_freq = 0, 1
    saving.interval, saving.load_step = 1 if run.name == "killed" else STEPS, run.resumes_at or -1
    config.validator.freq, config.validator.steps = 2, 6
    exec(sample_in_the_manual("torchtitan"), {"config": config, "tokens": STEP_ROWS * LENGTH})
    return config


def train(run):
    if run.resumes_at:
        if RANK == 0:
            shutil.copytree(FOLDER / "killed", FOLDER / run.name)
        torch.distributed.barrier()
    trainer = Trainer(config_of(run))
    steps = trainer.dataloader.loader

    def note_rows(module, inputs):
        if module.training:
            run.note(steps.step - 1, rows=inputs[0].view(-1, LENGTH).tolist())

    (trainer if IS_0_3 else trainer.engine).model_parts[0].register_forward_pre_hook(note_rows)
    metrics = trainer.metrics_processor
    metrics.log = lambda step, loss, *_, **__: run.note(step - 1, loss=loss)
    metrics.log_validation = lambda loss, step: run.note(step - 1, validation=loss)
    trainer.train()
    trainer.close()


def check_other_settings():
    def build(length=LENGTH, **settings):
        sizes = {"seq_len": length, "local_batch_size": 2}
        sizes |= {"max_context_length": length, "num_tokens_per_microbatch": 2 * length}
        return DataLoader.Config(**settings).build(dp_rank=0, dp_world_size=1, **sizes)

    rows = ts.open("train").windows(LENGTH, shuffle_documents=True)
    found = build(dataset_path="train", seed=5, repeat=False)
    for batch, expected in zip(
        found, ts.Loader(rows, 2, seed=5, mask_boundaries=True), strict=True
    ):
        assert torch.equal((batch[1] if IS_0_3 else batch.labels).view(2, -1), expected["targets"])
    with pytest.raises(ValueError, match="rows of 32 tokens do not fit"):
        build(16, dataset_path="train.toml")
    with pytest.raises(ValueError, match="is no multiple"):
        build(dataset_path="train", num_tokens_per_train_step=100)
    if not IS_0_3:
        with pytest.raises(ts.DataError, match="more than max_num_documents=1"):
            next(iter(build(dataset_path="train", max_num_documents=1)))
        capped = build(dataset_path="train", max_num_documents=2, validation=True, repeat=False)
        assert {int((b.positions == 0)[~b.padding_mask].sum()) for b in capped} <= {1, 2}
        batch = next(iter(build(dataset_path="train", num_mtp_layers=2)))
        assert batch.loss_token_counts.shape == batch.routing_token_counts.shape == (3,)


os.chdir(FOLDER)
if RANKS == 1:
    check_other_settings()
(FOLDER / f"tokenizer-{RANK}").mkdir(exist_ok=True)
Tokenizer(models.BPE()).save(str(FOLDER / f"tokenizer-{RANK}/tokenizer.json"))  # never used
torch.distributed.init_process_group("gloo")
time.sleep = lambda seconds: None
for each in RUNS:
    train(each)
finish()
