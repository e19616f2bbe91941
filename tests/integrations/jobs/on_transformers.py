import torch
import transformers
from runs import FOLDER, RUNS, STEPS, finish

import torchshards as ts
from torchshards.integrations.transformers import Trainer


def train(run):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=257, num_hidden_layers=1, **sizes)
    )

    def note_rows(module, _, inputs):
        if module.training:
            run.note(trainer.state.global_step, rows=inputs["input_ids"].tolist())

    class Notes(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            if "loss" in logs:
                run.note(state.global_step - 1, loss=logs["loss"])
            if "eval_validation_loss" in logs:
                run.note(state.global_step - 1, validation=logs["eval_validation_loss"])

    model.register_forward_pre_hook(note_rows, with_kwargs=True)
    arguments = transformers.TrainingArguments(
        FOLDER / run.name,
        per_device_train_batch_size=run.batch_size,
        gradient_accumulation_steps=run.accumulation,
        max_steps=STEPS,
        learning_rate=0.01,
        logging_steps=1,
        save_steps=1,
        eval_strategy="steps",
        eval_steps=2,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    trainer = Trainer(
        model,
        arguments,
        train_dataset=ts.Mix.from_toml(FOLDER / "train.toml"),
        eval_dataset={"validation": ts.open(FOLDER / "validation")},
        callbacks=[Notes()],
    )
    trainer.train(str(FOLDER / f"killed/checkpoint-{run.resumes_at}") if run.resumes_at else None)


for each in RUNS:
    train(each)
finish()
