"""Whisper learns to transcribe. Each line of speech.jsonl is like {"audio": "1.wav", "text": "Hello."}.

The files are mono, of 16 bits at 16 kHz, and at most 30 seconds long.

python transcribe.py
samerun export run tuned
"""

from datasets import load_dataset
from scipy.io import wavfile
from transformers import AutoModelForSpeechSeq2Seq, AutoProcessor

from samerun import Config, Task, Trainer

name = "openai/whisper-tiny"
processor = AutoProcessor.from_pretrained(name, language="english", task="transcribe")
data = load_dataset("json", data_files="speech.jsonl", split="train")


def collate(rows):
    batch = processor([wavfile.read(row["audio"])[1] / 2**15 for row in rows], sampling_rate=16000, return_tensors="pt")
    text = processor.tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")
    # -100 keeps the padding out of the loss. The model puts the first token in front by itself.
    return {**batch, "labels": text.input_ids.masked_fill(text.attention_mask == 0, -100)[:, 1:]}


model = AutoModelForSpeechSeq2Seq.from_pretrained(name)
task = Task(model=model, train_data=data, collate=collate, processor=processor)
Trainer(task, Config(run_dir="run", duration="3 epochs", batch={"size": 8, "micro": 2}, optimizer={"lr": 1e-5})).fit()
