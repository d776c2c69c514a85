"""Scores as people read them."""

from typing import TYPE_CHECKING

from featmem.wording import count_of, decimal, percent

from .terminal import say, table

if TYPE_CHECKING:
    from featmem import Scores
    from featmem.workflows.evaluate import Evaluation
    from featmem.workflows.update import UpdateResult

_LARGEST_MATRIX = 12


def show_update(result: "UpdateResult") -> None:
    if result.relearned:
        say(f"Relearned after an erasure: model {', '.join(map(str, result.relearned))}.")
    say(
        f"Model {result.model} ({result.learner}): episode {result.episode}, "
        f"{count_of(result.new_records, 'new training record')}, {result.seconds:.1f} s."
    )
    if result.dropped:
        say(f"--keep destroyed the features of {count_of(result.dropped, 'training record')}.")
    if (now := result.scores) is None:
        return
    before = result.previous_scores.recall if result.previous_scores else {}
    rows = [
        [
            *(name, now.class_records[name], percent(recall), percent(before.get(name))),
            decimal(now.class_auroc[name]),
        ]
        for name, recall in now.recall.items()
    ]
    table([["Class", "Test records", "Recall", "Previous version", "AUROC"], *rows])
    say(_headline(now))


def show_evaluation(result: "Evaluation", *, multi_label: bool) -> None:
    say(f"Model {result.model} on {count_of(result.records, 'record')}.")
    say(_headline(result))
    rows = [
        [
            name,
            result.class_records[name],
            percent(result.recall[name]),
            _auroc(result.class_auroc[name], result.class_auroc_interval.get(name)),
        ]
        for name in result.classes
    ]
    table([["Class", "Records", "Recall", "AUROC (95% interval)"], *rows])
    _show_confusion(result, multi_label=multi_label)
    sites = {f"Site {site}": scores for site, scores in result.by_site.items()}
    episodes = {f"Episode {n}" if n else "No episode yet": s for n, s in result.by_episode.items()}
    parts = {name: s for kind in (sites, episodes) if len(kind) > 1 for name, s in kind.items()}
    if parts:
        say()
        rows = [
            [name, s.records, percent(s.accuracy), percent(s.balanced_accuracy), decimal(s.auroc)]
            for name, s in parts.items()
        ]
        table([["", "Records", "Accuracy", "Balanced", "AUROC"], *rows])
    over = result.continual
    say()
    if over.acc is None:
        say("No Acc or Fgt over the versions: none had test records when it was learned.")
    else:
        say(
            f"Over the versions, each on the test split of its time: Acc {percent(over.acc)}, "
            f"Fgt {percent(over.forgetting)}, backward transfer {percent(over.backward_transfer)}."
        )
    if result.left_out:
        say(f"Left out, with no label that this model knows: {result.left_out:,}.")
    if result.skipped or result.failed:
        say(f"Not scored: skipped {result.skipped:,}, failed {result.failed:,}.")


def _headline(scores: "Scores") -> str:
    return (
        f"Accuracy {percent(scores.accuracy)} (majority baseline "
        f"{percent(scores.majority_baseline)}), balanced {percent(scores.balanced_accuracy)}, "
        f"AUROC {_auroc(scores.auroc, scores.auroc_interval)}."
    )


def _auroc(value: float | None, interval: tuple[float, float] | None) -> str:
    return decimal(value) + (f" ({interval[0]:.3f} to {interval[1]:.3f})" if interval else "")


def _show_confusion(result: "Evaluation", *, multi_label: bool) -> None:
    say()
    names = result.classes
    if multi_label:
        header = ["Finding", "True absent", "False alarm", "Missed", "Found"]
    elif len(names) <= _LARGEST_MATRIX:
        names = [f"{number} {name}" for number, name in enumerate(names, start=1)]
        header = ["True class, and answer", *map(str, range(1, len(names) + 1))]
    else:
        say("--json gives the confusion matrix.")
        return
    table([header, *([name, *row] for name, row in zip(names, result.confusion, strict=True))])
