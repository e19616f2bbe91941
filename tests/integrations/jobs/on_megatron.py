"""Takes batches from the manual's provider as Megatron does, and resumes under other groups."""

from types import SimpleNamespace

import torch
from megatron.core import parallel_state
from megatron.core.rerun_state_machine import RerunDataIterator
from megatron.core.utils import get_batch_on_this_cp_rank
from runs import FOLDER, RANK, finish, sample_in_the_manual

import torchshards as ts

args = SimpleNamespace(save=FOLDER, load=FOLDER, iteration=0, seq_length=8, eval_iters=1)
args.micro_batch_size, args.global_batch_size = 2, 12
script = {
    "rows": ts.from_tokens([range(1000)]).windows(8),
    "validation": ts.from_tokens([range(30)]),
    "get_args": lambda: args,
}
exec(sample_in_the_manual("megatron"), script)


def targets_in_a_reduction():
    group = parallel_state.get_data_parallel_group()
    loader = ts.EvalLoader(script["validation"], 8, 1, group=group)
    return loader.reduce(loader.tally(b, b["targets"] * 1.0) for b in loader)["rows"]["targets"]


torch.distributed.init_process_group("gloo")
parallel_state.initialize_model_parallel()
batches, validation = map(RerunDataIterator, script["provider"](None)[:2])
taken = [next(batches) for _ in range(3 * 10)]
scored = sum(next(validation)["loss_mask"].sum() for _ in range(3))
torch.distributed.all_reduce(scored)
assert targets_in_a_reduction() == 29
if RANK == 0:  # as megatron.training.checkpointing.maybe_save_dataloader_state does
    (saved := args.dataloader_save / "iter_0000010/mp_rank_00").mkdir(parents=True)
    state = {"dataloader_state_dict": batches.iterable.save_state()}
    torch.save(state, saved / "train_dataloader_dprank000.pt")
torch.distributed.barrier()

parallel_state.destroy_model_parallel()
parallel_state.initialize_model_parallel(context_parallel_size=2)
assert targets_in_a_reduction() == 29
args.micro_batch_size, args.iteration = 4, 10
batches = RerunDataIterator(script["provider"](None)[0])
sliced = [get_batch_on_this_cp_rank(next(batches)) for _ in range(3 * 2)]
torch.save((taken, sliced, scored), FOLDER / f"{RANK}.pt")
finish()
