"""Tasks: the messages and redrives that workers are to run.

Temporal hands the work out, and knows only the chat. What is to be said, and how far it has come, is kept here.

    due        a worker is to run it, or is running it
    waiting    its run has left a letter that waits for a person. It counts as due again once that letter changes
    ended      its run has ended
    failed     it could not be run, and the chat is as it was. Its message is kept
"""

import json
from collections.abc import Collection
from typing import Literal, NamedTuple

from policyloop.checks.content import Json
from policyloop.checks.fingerprint import digest
from policyloop.store.database import Conflict, Database, Row, Statement, escape, unescape
from policyloop.store.errors import StoreError
from policyloop.store.letter import Letter, encode
from policyloop.store.pages import MAX_BYTES

_UNFINISHED = "state IN ('due', 'waiting')"
_STILL_WAITS = (
    "SELECT 1 FROM policyloop_letters l WHERE l.id = t.letter_id AND (l.state = 'open' AND l.unknown_write = 1"
    " OR l.state = 'paused' AND t.answers = (SELECT count(*) FROM policyloop_answers WHERE subject = l.id))"
)
_DUE = f"{_UNFINISHED} AND (state = 'due' OR is_cancelled = 1 OR expires_at <= NOW OR NOT EXISTS ({_STILL_WAITS}))"
_AHEAD = (
    f"SELECT 1 FROM policyloop_tasks WHERE chat = t.chat AND queue = t.queue AND {_UNFINISHED}"
    " AND state = 'due' AND number < t.number"
)
_STATE = f"CASE WHEN {_DUE} THEN 'due' ELSE state END"
_COLUMNS = f"id, chat, key, number, {_STATE}, is_cancelled, first_id, problem, ending"
_LAST = "(SELECT coalesce(max(number), 0) + 1 FROM policyloop_tasks WHERE chat = ?)"
# A task that is queued again has a new number, so a worker that wakes from a freeze cannot change it.
_OURS = f"WHERE id = ? AND number = ? AND {_UNFINISHED}"
_LONGEST_BETWEEN_WAKES = 300


class Ending(NamedTuple):
    """How a task's run last stopped."""

    status: str
    rule: str
    reason: str
    state_id: str
    dead_letter_id: str | None

    @classmethod
    def of(cls, letter: Letter) -> "Ending":
        dead_letter_id = letter["id"] if letter["target"] else None
        return cls(letter["status"], letter["rule"], letter["reason"], letter["id"], dead_letter_id)


class Task(NamedTuple):
    id: str
    chat: str
    key: str  # of its message
    number: int  # its place in the chat's order
    state: Literal["due", "waiting", "ended", "failed"]
    is_cancelled: bool
    first_id: str  # of the letters that its run leaves. "" until that is known
    problem: str  # why it has failed or, if it is due, why the last try did
    ending: Ending | None


class Wait(NamedTuple):
    """A letter that waits for a person, as it was seen."""

    letter_id: str
    answers: int
    seconds: float | None  # until its next question expires


def id_of(chat: str, key: str) -> str:
    return f"task_{digest(escape(chat), escape(key))[:24]}"


def chat_of(letter: Letter) -> str:
    """A letter of no stored chat is run as if its chain were one."""
    return letter.get("chat") or letter["first_id"]


def _task(row: Row) -> Task:
    id, chat, key, number, state, is_cancelled, first_id, problem, ending = row
    ending = Ending(*json.loads(ending)) if ending else None
    return Task(
        id, unescape(chat), unescape(key), number, state, bool(is_cancelled), first_id, unescape(problem), ending
    )


class Queue:
    """The tasks of one task queue. Workers look for a task that has been due for `patience` seconds."""

    def __init__(self, database: Database, name: str, patience: float) -> None:
        self._database = database
        self._name = escape(name)
        self._patience = patience

    # For those who submit.

    def add_message(self, chat: str, key: str, body: Json) -> str:
        """Returns the task's id. A key that has been seen adds nothing."""
        task_id = id_of(chat, key)
        self._add(self._insert(task_id, chat, key, "", body))
        return task_id

    def add_redrive(self, letter: Letter, body: Json) -> str:
        """Returns the task's id. If a task's run left the letter, that task goes on."""
        chat, first_id = chat_of(letter), letter["first_id"]
        known = self._database.read(
            "SELECT id FROM policyloop_tasks WHERE chat = ? AND first_id = ?", escape(chat), first_id
        )
        task_id: str = known[0][0] if known else first_id
        renew = ("UPDATE policyloop_tasks SET body = ? WHERE id = ?", (encode(body), task_id))
        self._add(self._insert(task_id, chat, "", first_id, body), self._again(task_id, chat, "state <> 'due'"), renew)
        return task_id

    def retry(self, task_id: str, chat: str) -> None:
        self._add(self._again(task_id, chat, "state = 'failed'"))

    def cancel(self, task_id: str) -> None:
        cancel = f"UPDATE policyloop_tasks SET is_cancelled = 1 WHERE id = ? AND {_UNFINISHED}"
        self._database.change(cancel, task_id)

    def cancel_all(self, chat: str) -> None:
        cancel = f"UPDATE policyloop_tasks SET is_cancelled = 1 WHERE chat = ? AND queue = ? AND {_UNFINISHED}"
        self._database.change(cancel, escape(chat), self._name)

    def get(self, task_id: str) -> Task | None:
        return next(iter(self._select("id = ?", task_id)), None)

    def failed(self) -> list[Task]:
        return self._select("queue = ? AND state = 'failed' ORDER BY updated_at", self._name)

    def is_behind_another(self, task_id: str) -> bool:
        """Whether a worker will come to it unasked, once an earlier task of its chat is done."""
        select = f"SELECT 1 FROM policyloop_tasks t WHERE id = ? AND EXISTS ({_AHEAD})"
        return bool(self._database.read(select, task_id))

    # For workers.

    def next_due(self, chat: str) -> tuple[Task, Json] | None:
        """The task, and its message or its redrive. That is empty once its run has stopped for the first time."""
        select = f"SELECT body, {_COLUMNS} FROM policyloop_tasks t WHERE chat = ? AND queue = ? AND {_DUE}"
        rows = self._database.read(f"{select} ORDER BY number LIMIT 1", escape(chat), self._name)
        return (_task(rows[0][1:]), json.loads(rows[0][0])) if rows else None

    def seconds_until_due(self, chat: str, most: float) -> float | None:
        """None if the chat has no unfinished task."""
        [(seconds,)] = self._database.read(
            f"SELECT min(CASE WHEN {_DUE} THEN 0 ELSE coalesce(expires_at - NOW, ?) END)"
            f" FROM policyloop_tasks t WHERE chat = ? AND queue = ? AND {_UNFINISHED}",
            *(most, escape(chat), self._name),
        )
        return None if seconds is None else min(float(seconds), most)

    def count_resume(self, task: Task, turn: int) -> int:
        """How many times in a row its run has been resumed in this turn, by workers that then said nothing."""
        count = "UPDATE policyloop_tasks SET resumes = CASE turn WHEN ? THEN resumes + 1 ELSE 1 END, turn = ?"
        rows = self._database.change(f"{count} {_OURS} RETURNING resumes", turn, turn, task.id, task.number)
        return int(rows[0][0]) if rows else 0

    def leave(self, task: Task, problem: str = "") -> None:
        """It stays due, for another try."""
        self._set(task, "problem = ?", escape(problem))

    def fail(self, task: Task, problem: str) -> None:
        self._set(task, "state = 'failed', problem = ?", escape(problem))

    def stop(self, task: Task, first_id: str, ending: Ending | None, wait: Wait | None) -> None:
        changes = "state = ?, first_id = ?, ending = ?, body = '{}', problem = ''"
        changes += ", letter_id = ?, answers = ?, expires_at = NOW + ?, wake_at = 0, wake_after = ?"
        values = ("waiting" if wait else "ended", first_id, encode(ending) if ending else "")
        self._set(task, changes, *values, *(wait or Wait("", 0, None)), self._patience)

    def cancelled(self, task_ids: Collection[str]) -> list[str]:
        select = f"SELECT id FROM policyloop_tasks WHERE is_cancelled = 1 AND id IN ({', '.join('?' * len(task_ids))})"
        return [task_id for (task_id,) in self._database.read(select, *task_ids)] if task_ids else []

    def take_overdue(self, limit: int) -> set[str]:
        """The chats that Temporal may not know to be due. One worker gets each, and less often as it stays due."""
        overdue = f"queue = ? AND wake_at <= NOW AND {_DUE} AND NOT EXISTS ({_AHEAD})"
        select = f"SELECT id FROM policyloop_tasks t WHERE {overdue} ORDER BY wake_at LIMIT ?"
        ids = sorted(task_id for (task_id,) in self._database.read(select, self._name, limit))
        longer = f"CASE WHEN wake_after < {_LONGEST_BETWEEN_WAKES / 2} THEN wake_after * 2 ELSE wake_after END"
        take = f"UPDATE policyloop_tasks SET wake_at = NOW + wake_after, wake_after = {longer}"
        take += " WHERE id = ? AND wake_at <= NOW RETURNING chat"
        if not ids:
            return set()
        return self._database.write(lambda sql: {unescape(chat) for each in ids for (chat,) in sql(take, each)})

    def _select(self, where: str, *values: object) -> list[Task]:
        rows = self._database.read(f"SELECT {_COLUMNS} FROM policyloop_tasks t WHERE {where}", *values)
        return [_task(row) for row in rows]

    def _set(self, task: Task, changes: str, *values: object) -> None:
        statement = f"UPDATE policyloop_tasks SET {changes}, resumes = 0, updated_at = NOW {_OURS}"
        self._database.batch([(statement, (*values, task.id, task.number))])

    def _insert(self, task_id: str, chat: str, key: str, first_id: str, body: Json) -> Statement:
        text = encode(body)
        if len(text) > MAX_BYTES:
            raise StoreError(f"the message cannot be stored: it is over {MAX_BYTES // 2**20} MiB")
        columns = "id, chat, key, number, queue, first_id, body, wake_after, wake_at, updated_at"
        insert = f"INSERT INTO policyloop_tasks ({columns}) VALUES (?, ?, ?, {_LAST}, ?, ?, ?, ?, NOW + ?, NOW)"
        values = (task_id, escape(chat), escape(key), escape(chat), self._name, first_id, text)
        return f"{insert} ON CONFLICT (id) DO NOTHING", (*values, self._patience, self._patience)

    def _again(self, task_id: str, chat: str, condition: str) -> Statement:
        changes = f"state = 'due', number = {_LAST}, queue = ?, is_cancelled = 0, problem = '', ending = ''"
        statement = f"UPDATE policyloop_tasks SET {changes}, wake_at = NOW + ? WHERE id = ? AND {condition}"
        return statement, (escape(chat), self._name, self._patience, task_id)

    def _add(self, *statements: Statement) -> None:
        while True:
            try:
                return self._database.batch(statements, durable=True)
            except Conflict:  # another task has taken the number
                continue


def purge(database: Database, before: float) -> None:
    database.change(f"DELETE FROM policyloop_tasks WHERE updated_at < ? AND NOT {_UNFINISHED}", before)
