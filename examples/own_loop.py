"""Keep your own loop, and log what it does: python own_loop.py"""

import rollbook

SUMS = [(2, 3), (17, 25), (8, 9), (40, 2), (58, 67)]


def model(a, b):
    """Stands in for your model. It forgets to carry."""
    return str((a // 10 + b // 10) * 10 + (a + b) % 10)


with rollbook.start_run(label="no-carry", env="sums", params={"temperature": 0}) as run:
    for a, b in SUMS:
        completion = model(a, b)
        is_right = completion == str(a + b)
        run.log_episode(
            {
                "task": f"{a}+{b}",
                "success": is_right,
                "turns": [{"prompt": f"What is {a} + {b}?", "completion": completion}],
                "terms": {"correct": float(is_right), "length": -0.01 * len(completion)},
            }
        )

print(run.finish())
print(rollbook.query(f"SELECT task FROM episodes WHERE run_id = '{run.run_id}' AND success = 0"))
