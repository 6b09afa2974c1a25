"""Works out the share of a large run's time that goes to steps that it keeps. It measures nothing itself.

    python -m benchmarks.useful_time

It compares checkpoints alone with the save after a lost rank, the rescue. At 1,000 GPUs failures are too rare for that
to matter much. At 16,000 it gains one or two points; the rest goes to restarts and to waiting for silent failures.
All times are in seconds.
"""

import math

GPU_SECONDS_A_FAILURE = 16_384 * 54 * 86_400 / 419
"""Published in "The Llama 3 Herd of Models" (Meta, 2024), section 3.3.4."""

# Measured, by benchmarks/saving.py and benchmarks/rescue.py.
BLOCKED_SHARE_OF_A_WRITE = 0.1
RESCUE_BEYOND_A_WRITE = 3

# Assumed. A silent failure costs `parallel.timeout`. One that is not rescued goes back to the last checkpoint.
RESTART, WRITE, STEP = 300, 20, 10
SILENT_SHARE = 0.25
RESCUED_SHARE = 0.9


def useful_share(gpus: int, timeout: float, interval: float | None, rescued_share: float) -> float:
    """With no `interval` between checkpoints it takes the best one, by Young's formula."""
    between_failures, blocked = GPU_SECONDS_A_FAILURE / gpus, BLOCKED_SHARE_OF_A_WRITE * WRITE
    interval = interval or math.sqrt(2 * blocked * between_failures / (1 - rescued_share))
    # A checkpoint is of use only once it is written, so the steps that ran meanwhile are at risk too.
    lost = rescued_share * (STEP / 2 + WRITE) + (1 - rescued_share) * (interval / 2 + WRITE)
    lost += SILENT_SHARE * timeout + RESTART + (RESCUE_BEYOND_A_WRITE if rescued_share else 0)
    return (1 - lost / between_failures) * (1 - blocked / interval)


def table() -> str:
    rows = [
        "| `parallel.timeout` | `checkpoint.every` | 1,000 GPUs, without | With the rescue | 16,000 GPUs, without "
        "| With the rescue |",
        "|---|---|---|---|---|---|",
    ]
    for timeout, interval in (600, 3600), (600, 600), (600, None), (120, None):
        shares = [
            useful_share(gpus, timeout, interval, share) for gpus in (1000, 16_000) for share in (0, RESCUED_SHARE)
        ]
        every = f"{interval // 60} minutes" if interval else "The best for each"
        rows.append(f"| {timeout // 60} minutes | {every} | {' | '.join(f'{share:.1%}' for share in shares)} |")
    return "\n".join(rows)


if __name__ == "__main__":
    print(table())
