"""Fine-tune DistilBERT on SST-2 with a bottleneck, save it, and load it again."""

import argparse
import csv
from pathlib import Path

from transformers import AutoModelForSequenceClassification, AutoTokenizer, TrainingArguments, set_seed

import mireg
from mireg.adapters.transformers import InformationTrainer, from_pretrained


def sentences(file: Path | None, split: str) -> list[dict]:
    if file is None:
        from datasets import load_dataset

        return list(load_dataset("stanfordnlp/sst2", split="validation" if split == "dev" else split))
    with file.open(encoding="utf-8-sig", newline="") as lines:
        return [row for row in csv.DictReader(lines, delimiter="\t", quoting=csv.QUOTE_NONE) if row["split"] == split]


flags = argparse.ArgumentParser(description=__doc__)
flags.add_argument("--model", default="distilbert/distilbert-base-uncased")
flags.add_argument("--tsv", type=Path, help="columns split (train or dev), label and sentence, instead of a download")
flags.add_argument("--examples", type=int, default=2000, help="the most that are taken from each split")
flags.add_argument("--epochs", type=int, default=3)
flags.add_argument("--output", default="distilbert-sst2")
args = flags.parse_args()

set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(args.model)
train, dev = (
    [{**tokenizer(row["sentence"], truncation=True), "label": int(row["label"])} for row in rows[: args.examples]]
    for rows in (sentences(args.tsv, "train"), sentences(args.tsv, "dev"))
)
trainer = InformationTrainer(
    mireg.attach(AutoModelForSequenceClassification.from_pretrained(args.model)),
    TrainingArguments(
        args.output,
        num_train_epochs=args.epochs,
        per_device_train_batch_size=16,
        eval_strategy="epoch",
        logging_strategy="epoch",
        save_strategy="no",
    ),
    beta=mireg.AutoBeta(),
    train_dataset=train,
    eval_dataset=dev,
    processing_class=tokenizer,
    compute_metrics=lambda result: {"accuracy": (result.predictions.argmax(1) == result.label_ids).mean()},
)
trainer.train()
trainer.save_model()

model = from_pretrained(AutoModelForSequenceClassification, args.output)
print(mireg.predict(model, **tokenizer("a quietly wonderful film", return_tensors="pt")))
