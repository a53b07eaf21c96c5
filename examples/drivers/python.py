"""Enqueues from Python, on SQLite. Order 1 is committed, and order 2 is rolled back.

    DATABASE_URL=sqlite:outbox.db python3 python.py QUEUE
"""

import json
import os
import sqlite3
import sys

queue = sys.argv[1]
db = sqlite3.connect(os.environ["DATABASE_URL"].removeprefix("sqlite:"), timeout=20)
db.execute("CREATE TABLE IF NOT EXISTS orders (id INTEGER PRIMARY KEY)")

for order in (1, 2):
    db.execute("INSERT INTO orders (id) VALUES (?)", (order,))
    db.execute(
        "INSERT INTO outbox_enqueue (routing_key, json, reference) VALUES (?, ?, ?)",
        (queue, json.dumps(order), f"order-{order}"),
    )
    if order == 1:
        db.commit()
    else:
        db.rollback()
