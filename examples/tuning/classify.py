"""DistilBERT learns to classify. Each line of reviews.jsonl is like {"text": "A fine film.", "label": "positive"}.

python classify.py
samerun export run tuned
"""

from datasets import load_dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from samerun import Config, Task, Trainer

name = "distilbert/distilbert-base-uncased"
tokenizer = AutoTokenizer.from_pretrained(name)
rows = load_dataset("json", data_files="reviews.jsonl", split="train").class_encode_column("label")
labels = dict(enumerate(rows.features["label"].names))
data = rows.map(lambda row: tokenizer(row["text"], truncation=True))

# As a function, the model is built under the run's seed, and so is its new head.
model = lambda: AutoModelForSequenceClassification.from_pretrained(name, id2label=labels)  # noqa: E731
task = Task(model=model, train_data=data, processor=tokenizer)
Trainer(task, Config(run_dir="run", duration="3 epochs", batch={"size": 8, "micro": 2}, optimizer={"lr": 5e-5})).fit()
