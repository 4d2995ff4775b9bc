"""With wrong labels: one untuned run of `NoisyLabelLoss`, beside rivals that are tuned and post-processed."""

import argparse
from statistics import mean, median

from .. import common
from ..common import Results, Row
from .methods import LADDERS, WITH_CHANNEL
from .report import Difference, accuracy_and_nll, across_tasks, at, average, percent, points
from .search import Search, searches
from .tasks import WRONG_LABELS

MANY_WRONG = 0.16  # CIFAR-10N's set with 17% wrong labels has a little fewer in some draws.
FINDERS = "plain", "GCE", "ELR", "cleanlab", "best rival", "with the channel"


class Outcome:
    def __init__(self, search: Search) -> None:
        self.search = search
        # Sentences of different lengths cannot be mixed.
        rivals = ["plain", *(name for name in LADDERS if (name, search.task) != ("mixup", "minilm_20"))]
        self.rival = search.best(rivals)
        methods = {"best rival": self.rival, "with the channel": self.rival + WITH_CHANNEL}
        self.runs = {name: search.runs(methods.get(name, name)) for name in ("NoisyLabelLoss", *FINDERS)}
        self.ours = at("last", self.runs["NoisyLabelLoss"])
        self.wrong = average(self.runs["plain"], "wrong")
        self.against = {
            "plain training": at("stopped", self.runs["plain"]),
            "the best rival": at("stopped", self.runs["best rival"]),
            "that rival with mireg's channel": at("stopped", self.runs["with the channel"]),
        }
        # This one is picked on the test set, which no user could do.
        scores = [at(stage, self.runs[name]) for name in FINDERS if name != "cleanlab" for stage in ("stopped", "last")]
        self.against["the best of all those runs, by its test NLL"] = min(scores, key=lambda each: average(each, "nll"))
        self.against["plain training's last epoch, as it is"] = at("last", self.runs["plain"])


def summary(outcomes: list[Outcome]) -> str:
    def row(title: str, name: str, tasks: list[Outcome]) -> list[str]:
        changes = [percent(each.ours, each.against[name]) for each in tasks]
        accuracy = across_tasks(points(each.ours, each.against[name]) for each in tasks)
        return [title, accuracy, across_tasks(changes), f"{sum(each.mean < 0 for each in changes)} of {len(tasks)}"]

    held_out = [each for each in outcomes if each.search.half == "held out"]
    rows = [
        row(
            "plain training, where 17% or more are wrong",
            "plain training",
            [each for each in outcomes if each.wrong > MANY_WRONG],
        )
    ]
    rows += [row(name, name, outcomes) for name in outcomes[0].against]
    rows += [row(f"{name}, held-out tasks", name, held_out) for name in ("plain training", "the best rival")]
    return common.table(["mireg against", "accuracy (points)", "NLL (%)", "tasks with a lower NLL"], rows)


def by_task(outcomes: list[Outcome]) -> str:
    rows = []
    for each in outcomes:
        plain, rival, with_channel, *_ = map(accuracy_and_nll, each.against.values())
        estimate = average(each.runs["NoisyLabelLoss"], "error_rate")
        change = percent(each.ours, each.against["the best rival"])
        rows.append(
            [
                each.search.title,
                f"{each.wrong:.0%}, {estimate:.0%}",
                plain,
                f"{rival}, {each.rival}",
                with_channel,
                accuracy_and_nll(each.ours),
                change,
            ]
        )
    header = [
        "task",
        "wrong, `error_rate`",
        "plain",
        "best rival",
        "with the channel",
        "mireg",
        "NLL over the best rival (%)",
    ]
    return common.table(header, rows)


def finding(outcomes: list[Outcome]) -> str:
    def precisions(name: str) -> list[float]:
        return [average(each.runs[name], "precision") for each in outcomes]

    ours = precisions("NoisyLabelLoss")
    rows = [["`label_errors`", f"{100 * mean(ours):.1f}", "", ""]]
    for name in FINDERS:
        leads = [100 * (one - other) for one, other in zip(ours, precisions(name), strict=True)]
        title = name if name == "cleanlab" else f"the loss of: {name}"
        ahead = f"{sum(lead > 0 for lead in leads)} of {len(leads)}"
        rows.append(
            [title, f"{100 * mean(precisions(name)):.1f}", f"{Difference.of(leads)} ({median(leads):+.1f})", ahead]
        )
    return common.table(["ranked by", "average precision (%)", "mireg's lead (points)", "tasks that it leads"], rows)


def main(args: argparse.Namespace) -> None:
    results = Results(args.results, "wrong_labels")
    outcomes = list(map(Outcome, searches(args, results, WRONG_LABELS)))
    whole = len(outcomes) == sum(map(len, WRONG_LABELS.values()))
    runs: list[Row] = results.select()
    common.publish(args, "wrong_labels", by_task(outcomes), runs, whole=whole)
    common.publish(args, "finding", finding(outcomes), runs, whole=whole)
    if whole:
        common.publish(args, "wrong_labels_summary", summary(outcomes), runs)


if __name__ == "__main__":
    flags = common.parser(__doc__)
    flags.add_argument("--tasks", nargs="*", help="the default is all")
    main(common.parse(flags))
