import json
from itertools import islice

import pytest
import torch
import transformers

import torchshards as ts
from torchshards.integrations.transformers import Trainer

from support import sample_texts

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


class Wrapper(torch.nn.Module):
    """It takes no keywords for the loss, so it gives the mean of its own batch."""

    def __init__(self):
        super().__init__()
        self.inner = llama()

    def forward(self, input_ids, labels=None, position_ids=None):
        return self.inner(input_ids, labels=labels, position_ids=position_ids, use_cache=False)


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=257, num_hidden_layers=1, initializer_range=0.5, **sizes
    )
    return transformers.LlamaForCausalLM(config)


def trainer_of(folder, rows, kind=Trainer, settings=(), model=None, **options):
    """Gives it, and the list to which it adds the first token of each row that it trains on."""
    model, seen = model or llama(), []

    def note(module, _, inputs):
        seen.extend(inputs["input_ids"][:, 0].tolist() if module.training else [])

    model.register_forward_pre_hook(note, with_kwargs=True)
    settings = {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 2,
        "save_steps": 1,
        "use_cpu": True,
        "report_to": "none",
        "disable_tqdm": True,
    } | dict(settings)
    arguments = transformers.TrainingArguments(folder, **settings)
    return kind(model, arguments, train_dataset=rows, **options), seen


@pytest.fixture
def rows():
    return ts.from_tokens([[n, n, n] for n in range(1, 11)]).padded(4)


@pytest.mark.parametrize(
    "settings", [{}, {"ignore_data_skip": True}, {"restore_callback_states_from_checkpoint": True}]
)
def test_epochs_hold_every_row_and_resume_from_any_step(tmp_path, rows, settings):
    trainer, unbroken = trainer_of(tmp_path, rows)
    trainer.train()
    assert sorted(unbroken[:12]) == sorted(unbroken[12:]) == [0, 0, *range(1, 11)]  # 0 fills up
    for step in (2, 3, 4):
        resumed, seen = trainer_of(tmp_path / "resumed", rows, settings=settings)
        resumed.train(str(tmp_path / f"checkpoint-{step}"))
        assert seen == unbroken[4 * step :]
    trainer.train()
    assert unbroken[24:] == unbroken[:24]


def test_a_step_that_was_taken_but_not_trained_on_comes_again(tmp_path, rows):
    class Preempted(transformers.TrainerCallback):
        def on_substep_end(self, args, state, control, **_):
            control.should_training_stop = state.global_step == 1

    trainer, unbroken = trainer_of(tmp_path / "unbroken", rows)
    trainer.train()
    settings = {"save_strategy": "epoch"}
    trainer_of(tmp_path, rows, settings=settings, callbacks=[Preempted()])[0].train()
    resumed, seen = trainer_of(tmp_path, rows)
    resumed.train(True)
    assert seen == unbroken[4:]


def test_skips_count_the_trainers_steps_and_a_capped_mix_ends_the_run(tmp_path, rows):
    mix, settings = ts.Mix({"a": rows}, max_epochs=2), {"max_steps": 50, "data_seed": 3}
    trainer, seen = trainer_of(tmp_path, mix, settings=settings, loader_options={"epochs": None})
    trainer.loader.skip(1, 3)
    trainer.train()
    steps = [batch["input_ids"][:, 0].tolist() for batch in ts.Loader(mix, 4, seed=3, epochs=None)]
    assert seen == steps[0] + steps[3] + steps[4] and trainer.state.global_step == 3


def test_a_checkpoint_of_another_loader_is_refused_unless_data_is_to_be_ignored(tmp_path, rows):
    examples = [{"input_ids": row, "labels": row} for row in islice(rows, 8)]
    trainer_of(tmp_path, examples, transformers.Trainer)[0].train()
    with pytest.raises(ts.DataError, match="ignore_data_skip=True"):
        trainer_of(tmp_path, rows)[0].train(str(tmp_path / "checkpoint-1"))
    trainer_of(tmp_path, rows, settings={"ignore_data_skip": True})[0].train(
        str(tmp_path / "checkpoint-1")
    )
    saved = json.loads((tmp_path / "checkpoint-2/trainer_state.json").read_text())
    assert saved["stateful_callbacks"]["LoaderState"]["loader"]["step"] == 1


def test_other_datasets_work_as_they_do_in_the_plain_trainer(tmp_path, rows):
    examples = [{"input_ids": row, "labels": row} for row in islice(rows, 8)]
    results = []
    for kind in (Trainer, transformers.Trainer):
        trainer, seen = trainer_of(tmp_path, examples, kind, eval_dataset=examples)
        trainer.train()
        results.append((seen, trainer.evaluate()["eval_loss"]))
    assert results[0] == results[1]


@pytest.mark.parametrize("make_model", [llama, Wrapper])
@pytest.mark.parametrize("kind", ["packed", "padded"])
def test_losses_are_those_of_documents_run_one_by_one(tmp_path, kind, make_model):
    corpus, model = ts.from_texts(sample_texts(12, words=5), "bytes"), llama()
    documents = [corpus.document(n)[None] for n in range(12)]
    nats = sum(model(d, labels=d).loss.item() * (d.numel() - 1) for d in documents)
    expected = pytest.approx(nats / (corpus.num_tokens - 12), rel=1e-5)
    settings = {"gradient_accumulation_steps": 7, "max_steps": 1}
    rows = getattr(corpus, kind)(96)
    trainer, _ = trainer_of(tmp_path, rows, settings=settings, model=make_model())
    assert trainer.evaluate(corpus)["eval_loss"] == expected
    assert trainer.train().training_loss == expected
    assert all(weights.isfinite().all() for weights in trainer.model.parameters())


def test_a_model_that_cannot_part_documents_is_warned_of(tmp_path, rows):
    bloom = transformers.BloomForCausalLM(transformers.BloomConfig(vocab_size=257))
    with pytest.warns(UserWarning, match="names no position_ids"):
        trainer_of(tmp_path, rows.corpus.packed(8), model=bloom)[0].get_train_dataloader()


def test_a_new_run_starts_where_the_user_put_the_loader(tmp_path, rows):
    trainer, seen = trainer_of(tmp_path, rows, settings={"max_steps": 1})
    next(iter(trainer.get_train_dataloader()))
    trainer.train()
    trainer.loader.seek(4)
    trainer.train()
    steps = [
        b["input_ids"][:, 0].tolist()
        for b in ts.Loader(rows, 4, seed=42, epochs=2, drop_last=False)
    ]
    assert seen == steps[0] + steps[4]
    trainer, _ = trainer_of(tmp_path, rows)
    trainer.loader.skip(1, 2)
    with pytest.raises(ValueError, match="Set max_steps"):
        trainer.train()


def test_the_last_target_of_a_window_is_trained_on(tmp_path):
    tokens = torch.arange(1, 18)
    settings = {"max_steps": 1}
    trainer, _ = trainer_of(tmp_path, ts.from_tokens([tokens]).windows(4), settings=settings)
    logits = llama()(tokens[:-1].view(4, 4)).logits.flatten(0, 1)
    expected = torch.nn.functional.cross_entropy(logits, tokens[1:]).item()
    assert trainer.train().training_loss == pytest.approx(expected, rel=1e-5)


def test_the_wrong_kind_of_data_is_named(tmp_path, rows):
    with pytest.raises(TypeError, match="Pass rows"):
        trainer_of(tmp_path, rows.corpus, settings={"max_steps": 1})[0].train()
    with pytest.raises(TypeError, match="takes a corpus"):
        trainer_of(tmp_path, rows, eval_dataset={"a": rows})
    with pytest.raises(TypeError, match="Call evaluate"):
        trainer_of(tmp_path, rows)[0].predict(rows.corpus)
