"""`sql`, held to a real PostgreSQL."""

import subprocess
import sys

import psycopg
import pytest

from policyloop import cel
from tests.support.postgres import postgres  # noqa: F401 - a fixture

SCHEMA = """
CREATE TABLE users (id int PRIMARY KEY, name text, data jsonb, tags text[], joined timestamptz);
CREATE TABLE orders (id int, user_id int, total numeric);
CREATE SEQUENCE serials;
CREATE MATERIALIZED VIEW totals AS SELECT sum(total) FROM orders;
CREATE PROCEDURE tidy() LANGUAGE sql AS 'DELETE FROM orders';
CREATE FUNCTION forget() RETURNS int LANGUAGE sql AS 'DELETE FROM orders RETURNING id';
INSERT INTO users VALUES (1, 'Ada', '{"a": 1}', '{x}', now());
INSERT INTO orders VALUES (1, 1, 10);
"""
READS = [
    "SELECT 1",
    "select * from users;",
    "  -- the latest\r\nSELECT * FROM orders ORDER BY id DESC LIMIT 5 OFFSET 1; -- done",
    "/* DELETE FROM users; */ SELECT count(*) FROM users",
    "SELECT 'DROP TABLE users; --', 'it''s' AS \"update\"",
    "SELECT u.name, sum(o.total) FROM users u LEFT JOIN orders o ON o.user_id = u.id GROUP BY 1 HAVING count(*) > 1",
    "WITH big AS (SELECT * FROM orders WHERE total > 5) SELECT * FROM big",
    "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 3) SELECT * FROM n",
    "(SELECT id FROM users) UNION (SELECT id FROM orders) EXCEPT SELECT 9",
    "(SELECT 1)",
    "VALUES (1), (2)",
    "SELECT 1; SELECT 2",
    "SELECT data->>'a', data @> '{\"a\": 1}', id::text FROM users WHERE name ILIKE '%#%' AND name ~ '^\\w'",
    "SELECT tags[1], ARRAY['a', 'b'], unnest(tags) FROM users WHERE 'x' = ANY(tags)",
    "SELECT DISTINCT ON (user_id) id, row_number() OVER (PARTITION BY user_id ORDER BY id) FROM orders",
    "SELECT count(*) FILTER (WHERE total > 1), percentile_cont(0.5) WITHIN GROUP (ORDER BY total) FROM orders",
    "SELECT date_trunc('day', joined), age(joined), extract(year FROM joined), now() - interval '1 day' FROM users",
    "SELECT * FROM users u, LATERAL (SELECT * FROM orders WHERE user_id = u.id) o",
    "SELECT * FROM generate_series(1, 3) g WHERE EXISTS (SELECT 1 FROM users WHERE id = g)",
    "SELECT CASE WHEN id > 1 THEN replace(name, 'a', 'b') ELSE substring(name FROM 1 FOR 2) END FROM users",
    "SELECT table_name FROM information_schema.tables WHERE table_schema = 'public'",
    "SELECT pg_size_pretty(pg_total_relation_size('users'))",
    "SELECT * FROM orders FETCH FIRST 1 ROWS ONLY",
    "SELECT last_value FROM serials",
    "EXPLAIN SELECT * FROM users",
    "EXPLAIN ANALYZE VERBOSE SELECT * FROM users",
    "explain (analyze, format json) select 1",
    "SHOW search_path",
]
READS_IN_ITS_DIALECT = ["SELECT $a$; DROP TABLE users$a$", "SELECT E'\\''", "SELECT data #> '{a}' FROM users --x"]
WRITES = [
    "INSERT INTO orders VALUES (2, 1, 5)",
    "insert into users (id) values (1) on conflict (id) do update set name = 'x'",
    "UPDATE users SET name = 'x' RETURNING *",
    "DELETE FROM orders",
    "MERGE INTO orders o USING users u ON o.id = u.id WHEN MATCHED THEN DELETE",
    "TRUNCATE orders",
    "DROP TABLE users",
    "ALTER TABLE users ADD note text",
    "CREATE TABLE copied AS SELECT * FROM users",
    "CREATE TEMP TABLE scratch (a int)",
    "CREATE INDEX ON orders (id)",
    "CREATE VIEW v AS SELECT 1",
    "COMMENT ON TABLE users IS 'x'",
    "GRANT SELECT ON users TO PUBLIC",
    "REVOKE ALL ON users FROM PUBLIC",
    "REFRESH MATERIALIZED VIEW totals",
    "ALTER SEQUENCE serials RESTART",
    "CALL tidy()",
    "DO $$ BEGIN DELETE FROM orders; END $$",
    "SELECT * INTO copied FROM users",
    "SELECT * FROM users FOR UPDATE",
    "SELECT * FROM (SELECT * FROM users FOR KEY SHARE) u",
    "SELECT nextval('serials')",
    "SELECT pg_catalog.\"setval\" /* now */ ('serials', 5)",
    "SELECT query_to_xml('SELECT nextval(''serials'')', true, true, '')",
    "SELECT U&\"n\\0065xtval\"('serials')",
    "WITH gone AS (DELETE FROM orders RETURNING *) SELECT * FROM gone",
    "WITH added AS (INSERT INTO orders VALUES (3) RETURNING id) SELECT 1",
    "WITH a AS (SELECT 1) UPDATE users SET name = 'x'",
    "EXPLAIN ANALYZE DELETE FROM orders",
    "EXPLAIN (ANALYZE) SELECT nextval('serials')",
    "EXPLAIN SELECT 1; DELETE FROM orders",
    "SHOW search_path; TRUNCATE orders",
    "SELECT 1; DROP TABLE users",
    "SELECT 1 --\r; DROP TABLE users",
    "SELECT '\\'; DROP TABLE users --'",
    "SELECT E'\\''; DROP TABLE users --'",
    "SELECT E'a'\n'\\''; DROP TABLE users --'",
    "SELECT 1 /* /* */ ' */; DROP TABLE users --'",
    "SELECT $$'$$; DROP TABLE users --'",
    "SELECT 1 AS a$b$; DROP TABLE users; SELECT 1 AS c$b$",
    "SHOW search_path /* ' */; DROP TABLE users --'",
    "PREPARE p AS DELETE FROM orders; EXECUTE p",
]
# A read-only transaction allows these, though each changes something or can end the protection.
REFUSED_TO_BE_SAFE = [
    "SET search_path = other",
    "SELECT set_config('search_path', 'other', false)",
    "COMMIT",
    "LOCK TABLE users IN ACCESS SHARE MODE",
    "EXPLAIN DELETE FROM orders",
    "SELECT pg_advisory_xact_lock(1)",
    "NOTIFY news",
]


def value(source, text):
    """The result, or the name of the error."""
    try:
        return cel.compile(source).evaluate({"text": text})
    except cel.CelError as error:
        return error.problems[0].name


def verdicts(text):
    return [value(f"sql(text{dialect}).readOnly", text) for dialect in ("", ", 'postgres'")]


def test_read_only_agrees_with_a_read_only_transaction(postgres):  # noqa: F811
    with psycopg.connect(postgres.new_database()) as connection:
        connection.execute(SCHEMA)
        connection.commit()
        connection.read_only = True

        def is_allowed(statement):
            try:
                connection.execute(statement)
            except psycopg.errors.ReadOnlySqlTransaction:
                return False
            finally:
                connection.rollback()
            return True

        for statement in READS:
            assert is_allowed(statement) and verdicts(statement) == [True, True], statement
        for statement in READS_IN_ITS_DIALECT:
            assert is_allowed(statement) and verdicts(statement) == ["bad-sql", True], statement
        for statement in WRITES:
            assert not is_allowed(statement) and True not in verdicts(statement), statement
        for statement in REFUSED_TO_BE_SAFE:
            assert is_allowed(statement) and verdicts(statement) == [False, False], statement
        # What the manual says that no parser can know.
        assert not is_allowed("SELECT forget()") and verdicts("SELECT forget()") == [True, True]


@pytest.mark.parametrize(
    ("dialect", "text", "is_read_only"),
    [
        ("MySQL", "SELECT `a` FROM `t` WHERE b = 'it\\'s' # DROP", True),
        ("mysql", "SHOW TABLES", True),
        ("mysql", "DESCRIBE t", True),
        ("mysql", "EXPLAIN ANALYZE DELETE FROM t", False),
        ("mysql", "SELECT 1 /*! ; DROP TABLE t */", "bad-sql"),
        ("mysql", "SELECT 1 --1; DROP TABLE t", False),
        ("mysql", "REPLACE INTO t VALUES (1)", False),
        ("sqlite", "EXPLAIN QUERY PLAN SELECT [a b] FROM t", True),
        ("sqlite", "PRAGMA user_version = 1", False),
        ("sqlite", "ATTACH 'a.db' AS a", False),
        ("tsql", "SELECT TOP 1 * FROM t", True),
        ("tsql", "SELECT 1 DELETE FROM t", False),
        ("tsql", "SELECT NEXT VALUE FOR s", False),
        ("oracle", "SELECT s.NEXTVAL FROM dual", False),
        ("", "SELECT 'a\\'' ; DROP TABLE t; -- '", "bad-sql"),
        ("", "SELECT 1 # '\n; DROP TABLE t; -- '", "bad-sql"),
        ("", "SELECT a['] ; DROP TABLE t; --']", "bad-sql"),
        ("", "SELECT * FROM t WHERE a = $1", True),
        ("", " ; -- nothing", "bad-sql"),
        ("", "hello", False),
        ("postgre", "SELECT 1", "bad-dialect"),
    ],
)
def test_other_dialects(dialect, text, is_read_only):
    assert value(f"sql(text, '{dialect}').readOnly", text) == is_read_only


@pytest.mark.parametrize(
    ("text", "tables"),
    [
        ('SELECT * FROM Users u JOIN "Orders" o ON true WHERE 1 IN (SELECT 1 FROM c)', ["c", "orders", "users"]),
        ("SELECT * FROM hr.salaries", ["hr.salaries", "salaries"]),
        ("WITH a AS (SELECT * FROM t), b AS (SELECT * FROM a) SELECT * FROM a JOIN b ON true", ["t"]),
        ("WITH a AS (SELECT * FROM t) SELECT * FROM a UNION SELECT * FROM a", ["t"]),
        ("WITH RECURSIVE a AS (SELECT 1 UNION SELECT * FROM a) SELECT * FROM a", []),
        ("WITH users AS (SELECT * FROM users) SELECT * FROM users", ["users"]),
        ("WITH a AS (SELECT * FROM users), users AS (SELECT 1) SELECT * FROM a", ["users"]),
        ('WITH "USERS" AS (SELECT 1) SELECT * FROM USERS', ["users"]),
        ("SELECT * FROM (WITH users AS (SELECT 1) SELECT 1) a, users", ["users"]),
        ("WITH users AS (SELECT 1) DELETE FROM users", ["users"]),
        ("SELECT * FROM (TABLE users) a", ["users"]),
        ("SELECT * FROM generate_series(1, 2)", []),
        ("INSERT INTO a (x) SELECT * FROM b; DROP TABLE c, d; EXPLAIN UPDATE e SET x = 1", ["a", "b", "c", "d", "e"]),
        ("DROP SCHEMA public CASCADE", "bad-sql"),
        ("CALL tidy()", "bad-sql"),
        ("SELECT table_to_xml('users', true, true, '')", "bad-sql"),
    ],
)
def test_tables(text, tables):
    assert value("sql(text).tables", text) == tables


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("SELECT " + "(" * 5000 + "1" + ")" * 5000, "too-deep"),
        ("SELECT " + "NOT " * 5000 + "a", "too-deep"),
        ("SELECT " + "struct(" * 20 + "1" + ")" * 20, "too-deep"),
        ("SELECT * FROM a" + " JOIN b" * 40, "bad-sql"),
        ("SELECT " + "1," * 20_000 + "1", "too-long"),
        ("SELECT 1" + " " * 200_000, "too-long"),
    ],
    ids=range(6),
)
def test_sql_past_a_limit_is_an_error(text, name):
    assert (value("sql(text).readOnly", text), value("isSQL(text)", text)) == (name, False)


def test_a_statement_is_not_logged(caplog):
    assert value("isSQL(text, 'postgres') && !sql(text).readOnly", "ALTER ROLE ada PASSWORD 'hunter2'") is True
    assert caplog.text == ""


def test_a_policy_that_needs_sqlglot_says_so_on_loading():
    script = """
import sys
sys.modules["sqlglot"] = None
from policyloop.policy import loads
loads('''rules = [{ id = "a", on = "tool_call", action = "ask", when = "!sql(call.input.q).readOnly" }]''')
"""
    shown = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "error[missing-extra] rules[0].when: `sql` needs sqlglot" in shown
    assert "pip install 'policyloop[sql]'" in shown
