"""T5 learns to summarize. Each line of articles.jsonl is like {"text": "...", "summary": "..."}.

python summarize.py
samerun export run tuned
"""

from datasets import load_dataset
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, DataCollatorForSeq2Seq

from samerun import Config, Task, Trainer

name = "google-t5/t5-small"
tokenizer = AutoTokenizer.from_pretrained(name)
rows = load_dataset("json", data_files="articles.jsonl", split="train")
data = [tokenizer("summarize: " + row["text"], text_target=row["summary"], truncation=True) for row in rows]

model = AutoModelForSeq2SeqLM.from_pretrained(name)
task = Task(model=model, train_data=data, collate=DataCollatorForSeq2Seq(tokenizer), processor=tokenizer)
Trainer(task, Config(run_dir="run", duration="3 epochs", batch={"size": 8, "micro": 2}, optimizer={"lr": 3e-4})).fit()
