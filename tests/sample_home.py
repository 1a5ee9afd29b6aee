"""Small runs under the labels that the manual's examples use."""

from rollbook.settings import Home
from rollbook.store.database import Store
from tests.toys import record
from tests.trainings import add_checkpoint, add_training, logged


def played(solved, hacked=False, **fields):
    """Eight tasks, four times each. The first `solved` always succeed, and the others once."""
    for task in range(8):
        for sample in range(4):
            success = task < solved or sample == 0
            terms = {"solved": float(success != hacked), "format": 0.1, "length": -sample / 100}
            yield fields | {
                "task": f"t{task}",
                "sample": sample,
                "success": success,
                "score": float(success),
                "outcomes": {"flag": success, "number": task},
                "turns": [{"prompt": f"t{task}", "completion": f"{task}", "parsed_ok": True}],
                "steps": [{"turn": 0, "action": task, "terms": terms}],
            }


def add_checkpoints():
    """The row of checkpoints `sft`, and the training `grpo`."""
    for step, solved in ((0, 1), (200, 6)):
        record(played(solved), "sft", checkpoint_step=step)
    rollouts = [episode for step in (1, 2) for episode in played(step, train_step=step)]
    metrics = logged(1, reward=0.4, loss=0.2) + logged(2, reward=0.5, loss=0.1)
    with Store(Home.locate(), write=True) as store:
        training = add_training(store, rollouts, metrics, params={"output_dir": "out"})
        for step, solved in ((0, 1), (2, 6)):
            add_checkpoint(store, training, step, played(solved), held_out=False)
