"""A LoRA classifier with a bottleneck: train it, save the adapter, load it again, merge it and detach."""

import argparse

import peft
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, set_seed

import mireg
from mireg.adapters.peft import from_pretrained

REVIEWS = {"a wonderful film": 1, "good from start to end": 1, "a bad film": 0, "dull and far too long": 0}

flags = argparse.ArgumentParser(description=__doc__)
flags.add_argument("--model", default="distilbert/distilbert-base-uncased")
flags.add_argument("--output", default="adapter")
args = flags.parse_args()

set_seed(0)
batch = AutoTokenizer.from_pretrained(args.model)(list(REVIEWS), padding=True, return_tensors="pt")
labels = torch.tensor(list(REVIEWS.values()))

# Wrap first. `attach` then registers the layer with the adapter, so that it is saved with it.
lora = peft.LoraConfig(task_type="SEQ_CLS", r=4, target_modules=r".*\.(q_lin|v_lin|query|value)")
model = mireg.attach(peft.get_peft_model(AutoModelForSequenceClassification.from_pretrained(args.model), lora))
criterion = mireg.InformationPenalty(torch.nn.CrossEntropyLoss(), model)
optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 1e-3)

model.train()
for _ in range(20):
    optimizer.zero_grad()
    criterion(model(**batch), labels).backward()
    optimizer.step()
trained = model.eval()(**batch)
model.save_pretrained(args.output)

reloaded = from_pretrained(AutoModelForSequenceClassification.from_pretrained(args.model), args.output).eval()
print(f"Rate: {mireg.rate(trained).mean():.1f} nats, and {mireg.rate(reloaded(**batch)).mean():.1f} after loading")

stock = mireg.detach(reloaded.merge_and_unload())
difference = (stock(**batch).logits - trained.logits).abs().max()
print(f"The merged {type(stock).__name__} differs by at most {difference:.1g}")
