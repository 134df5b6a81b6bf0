"""Stored chats on many machines: Temporal hands the work out, finds dead workers and keeps the timers.

    app.py        the user's side: submit a message, and await its outcome
    workflow.py   one workflow for each chat that has work. It runs the activity, and sleeps in between
    worker.py     the activity, with its heartbeats, and a watch on the store for what Temporal has not been told
    step.py       what the activity does: take the chat's next task as far as it goes

All state is in the store (`store/tasks.py`), and Temporal's history holds ids only. So every step bears repeating, and
a wake-up that was not needed does no harm.
"""

from policyloop.integrations.temporal.app import App, Task, TaskFailed
from policyloop.integrations.temporal.worker import Worker

__all__ = ["App", "Task", "TaskFailed", "Worker"]
