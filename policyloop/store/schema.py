"""The store's tables. A new store is made by running every migration, so there is one definition of each."""

FORMAT = 2

# The statements that lead to each format from the one before. BYTES is the database's type for binary data.
MIGRATIONS: dict[int, tuple[str, ...]] = {
    1: (
        """CREATE TABLE policyloop_letters (
            id TEXT PRIMARY KEY, first_id TEXT NOT NULL, created_at DOUBLE PRECISION NOT NULL, state TEXT NOT NULL,
            rule TEXT NOT NULL, tool TEXT NOT NULL, policy TEXT NOT NULL, reason TEXT NOT NULL, context TEXT NOT NULL,
            unknown_write INTEGER NOT NULL, nested INTEGER NOT NULL, is_copy INTEGER NOT NULL,
            note TEXT NOT NULL DEFAULT '', holder TEXT NOT NULL,
            lease_until DOUBLE PRECISION NOT NULL DEFAULT 0, lapsed INTEGER NOT NULL DEFAULT 0,
            deliver_to TEXT, deliver_at DOUBLE PRECISION NOT NULL DEFAULT 0,
            delivery_error TEXT NOT NULL DEFAULT '')""",
        "CREATE INDEX policyloop_by_time ON policyloop_letters (created_at)",
        "CREATE INDEX policyloop_by_chain ON policyloop_letters (first_id)",
        "CREATE INDEX policyloop_outbox ON policyloop_letters (deliver_to, deliver_at) WHERE deliver_to IS NOT NULL",
        # Apart, so that listing and renewing a lease never touch a conversation.
        "CREATE TABLE policyloop_bodies (id TEXT PRIMARY KEY, body TEXT NOT NULL)",
        "CREATE TABLE policyloop_format (version INTEGER NOT NULL, identity TEXT NOT NULL)",
    ),
    2: (
        # A live run has a row among the letters, hidden by its lease. It has pages in place of a body.
        "ALTER TABLE policyloop_letters ADD COLUMN chat TEXT",
        "ALTER TABLE policyloop_letters ADD COLUMN is_answered INTEGER NOT NULL DEFAULT 0",
        "CREATE INDEX policyloop_by_chat ON policyloop_letters (chat) WHERE chat IS NOT NULL",
        """CREATE TABLE policyloop_pages (
            journal TEXT NOT NULL, number BIGINT NOT NULL, holder TEXT NOT NULL, body BYTES NOT NULL,
            PRIMARY KEY (journal, number))""",
        # Page -1 of a stored chat is its state as it was before page `snapshot`.
        """CREATE TABLE policyloop_chats (
            name TEXT PRIMARY KEY, updated_at DOUBLE PRECISION NOT NULL, snapshot BIGINT NOT NULL DEFAULT 0)""",
        # The subject of an answer is its letter, and that of a finding about a write is its chat.
        """CREATE TABLE policyloop_answers (
            subject TEXT NOT NULL, item TEXT NOT NULL, given_at DOUBLE PRECISION NOT NULL, body TEXT NOT NULL,
            PRIMARY KEY (subject, item))""",
        """CREATE TABLE policyloop_writes (
            chat TEXT NOT NULL, digest TEXT NOT NULL, number BIGINT NOT NULL, status TEXT NOT NULL,
            made_at DOUBLE PRECISION NOT NULL, ends_by DOUBLE PRECISION NOT NULL,
            PRIMARY KEY (chat, digest, number))""",
        # An account of a quota. `used` is the sum of its uses, in millionths, and none of them outlasts `ends_at`.
        """CREATE TABLE policyloop_quotas (
            id TEXT PRIMARY KEY, name TEXT NOT NULL, measure TEXT NOT NULL, key TEXT NOT NULL, cap BIGINT NOT NULL,
            per DOUBLE PRECISION NOT NULL, used BIGINT NOT NULL, ends_at DOUBLE PRECISION NOT NULL)""",
        """CREATE TABLE policyloop_uses (
            account TEXT NOT NULL, id TEXT NOT NULL, is_spare INTEGER NOT NULL, amount BIGINT NOT NULL,
            ends_at DOUBLE PRECISION NOT NULL, PRIMARY KEY (account, id, is_spare))""",
        "CREATE INDEX policyloop_by_end ON policyloop_uses (account, is_spare, ends_at)",
        """CREATE TABLE policyloop_breakers (
            key TEXT PRIMARY KEY, failures BIGINT NOT NULL, since DOUBLE PRECISION NOT NULL)""",
        """CREATE TABLE policyloop_tasks (
            id TEXT PRIMARY KEY, chat TEXT NOT NULL, key TEXT NOT NULL, number BIGINT NOT NULL, queue TEXT NOT NULL,
            state TEXT NOT NULL DEFAULT 'due', is_cancelled INTEGER NOT NULL DEFAULT 0, body TEXT NOT NULL,
            first_id TEXT NOT NULL, problem TEXT NOT NULL DEFAULT '', ending TEXT NOT NULL DEFAULT '',
            letter_id TEXT NOT NULL DEFAULT '', answers BIGINT NOT NULL DEFAULT 0, expires_at DOUBLE PRECISION,
            turn BIGINT NOT NULL DEFAULT 0, resumes BIGINT NOT NULL DEFAULT 0, wake_after DOUBLE PRECISION NOT NULL,
            wake_at DOUBLE PRECISION NOT NULL, updated_at DOUBLE PRECISION NOT NULL, UNIQUE (chat, number))""",
        "CREATE INDEX policyloop_unfinished ON policyloop_tasks (chat, number) WHERE state IN ('due', 'waiting')",
    ),
}
