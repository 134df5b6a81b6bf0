"""Claude Code's hooks. `policyloop hook` starts for every event, so this package imports nothing by itself.

    command.py    the process that the host starts: it passes the event on, and has a deadline
    resident.py   the process that stays, with the policy and the chats loaded
    failures.py   the answer when we cannot judge an event
    responses.py  the forms of the tools' results

Those use only the standard library, so that they can still refuse a call when the rest cannot be imported.

    files.py      a policy's files, read again when they change
    hooks.py      from an event to a step of a `HookSession`, and from its ruling to an answer
    endings.py    what the host's errors and its transcript say of a call
"""
