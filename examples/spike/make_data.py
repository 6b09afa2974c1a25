"""Writes stories.jsonl: 1,000 simple stories, of which that on line 618 is corrupt."""

import json
import random
from pathlib import Path

WORDS = ["The cat", "A dog", "My friend"], ["sees", "likes", "finds"], ["the ball.", "a tree.", "our house."]

rng = random.Random(0)
stories = [" ".join(rng.choice(part) for _ in range(6) for part in WORDS) for _ in range(1000)]
stories[617] = "~" * 100
Path(__file__).with_name("stories.jsonl").write_text("".join(json.dumps({"text": one}) + "\n" for one in stories))
