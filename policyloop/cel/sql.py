"""Whether SQL only reads, and which tables it names. sqlglot is lenient, so the checks around it are strict."""

import logging
import re
from collections.abc import Iterator
from contextvars import ContextVar
from itertools import pairwise

from sqlglot import Dialect, TokenType, exp
from sqlglot.dialects import Dialects
from sqlglot.tokenizer_core import Token

from policyloop.cel.errors import CelError, brief, fault
from policyloop.cel.spelling import suggest

MAX_TOKENS = 20_000
MAX_DEPTH = 25
_MAX_TYPE_DEPTH = 6  # sqlglot's time doubles with each level of `STRUCT(STRUCT(...))`

_DIALECTS = [each.value for each in Dialects if each.value]
_ALIASES = {"": "postgres", "postgresql": "postgres", "mariadb": "mysql", "mssql": "tsql", "sqlserver": "tsql"}

# Comments that a server runs, and quoting and line ends that sqlglot reads otherwise than some server.
_MISREAD = re.compile(r"""/\*M?!|\{#|\r(?!\n)|\b[uU]&["']|\b[nN]?[qQ]'[\[({<!]""")
# Text in which every common database finds the same strings and comments.
_PORTABLE = re.compile(
    r"""(?:[^'"`$\#\[/-]++ | \$(?=\d++(?!\w*\$)) | /(?!\*) | -(?!-)
        | '(?:[^'\\]|\\[^'])*+' | "(?:[^"\\]|\\[^"])*+"
        | \[ (?:[^]'"`$\#/-] | -(?!-) | '[^]'\\]*+' | "[^]"\\]*+")*+ \](?!\])
        | --(?=\s|\Z)[^\n]*+ | /\*(?:[^*/]|\*(?!/)|/(?!\*))*+\*/
    )*+""",
    re.VERBOSE,
)
_EXPLAIN = re.compile(r"(?i)\s*(?:\((?!\s*(?:select|with|\())[\w\s,]*\)|query\s+plan\b|(?:(?:analy[sz]e|verbose)\s+)*)")

_READS = (exp.Query, exp.Values, exp.Show, exp.Describe)
_CHANGES = (exp.DML, exp.DDL, exp.Into, exp.Lock, exp.NextValueFor, exp.Command)
# Statements whose tables are all found. Others, such as `DROP SCHEMA`, reach tables that they do not name.
_NAME_THEIR_TABLES = (exp.Query, exp.Values, exp.Describe, exp.Insert, exp.Update, exp.Delete, exp.Merge)
# SQL Server needs no `;` before a statement, and sqlglot may take its first word for an alias.
_WRITING_WORDS = {
    *("ALTER", "BACKUP", "CHECKPOINT", "COMMIT", "CREATE", "DBCC", "DELETE", "DENY", "DROP", "EXEC", "EXECUTE"),
    *("GRANT", "INTO", "KILL", "MERGE", "RECONFIGURE", "RESTORE", "REVOKE", "ROLLBACK", "SHUTDOWN", "UPDATE"),
}
# Built-in functions that run SQL given as text, or read a table named in text.
_RUNS_SQL = re.compile(
    r"""dblink\w*|(query|table|cursor|schema|database)_to_xml\w*|ts_stat|ts_rewrite|crosstab\d?
    |open(query|rowset|datasource)|query|query_table|identifier""",
    re.VERBOSE,
)
_WRITES = re.compile(
    r"""nextval|setval|set_config|setseed|load_extension|writefile|get_lock|release_\w*locks?|system\$\w+
    |lo_(creat|create|export|from_bytea|import|put|truncate\w*|unlink)|lowrite|(brin|gin)_\w+
    |pg_(try_)?advisory_\w+|pg_\w+_backend|pg_stat_\w*reset\w*|pg_notify|pg_promote|pg_file_\w+
    |pg_(backup|copy|create|drop|import|log|logical|reload|replication|rotate|start|stop|switch|wal_replay)_\w+""",
    re.VERBOSE,
)

_parsing = ContextVar("parsing", default=False)
# sqlglot would log the text of a statement that it does not know.
logging.getLogger("sqlglot").addFilter(lambda record: not _parsing.get())


def dialect_named(name: str) -> Dialect:
    known = _ALIASES.get(name.lower(), name.lower())
    if known not in _DIALECTS:
        raise fault("bad-dialect", f"{brief(name)} is not a dialect of SQL", suggest(name, _DIALECTS))
    return Dialect.get_or_raise(known)


def read(text: str, dialect_name: str) -> tuple[bool, list[str] | None]:
    """Whether the text only reads, and its tables if they can be known."""
    dialect = dialect_named(dialect_name)
    if misread := _MISREAD.search(text):
        raise _unreadable(f"it has {brief(misread[0])}")
    if not dialect_name and not _PORTABLE.fullmatch(text):
        help = 'name the dialect, as in sql(text, "postgres")'
        raise fault("bad-sql", "databases differ on where this SQL's strings and comments end", help)
    tokens, statements = _parse(text, dialect)
    functions = [name.text.lower() for name, after in pairwise(tokens) if after.token_type == TokenType.L_PAREN]
    runs_sql = any(map(_RUNS_SQL.fullmatch, functions))
    may_write = runs_sql or any(map(_WRITES.fullmatch, functions)) or any(map(_is_writing_word, tokens))
    is_read_only = not may_write and all(map(_only_reads, statements))
    if runs_sql or not all(map(_names_its_tables, statements)):
        return is_read_only, None
    return is_read_only, sorted({name for statement in statements for name in _tables(statement)})


def _unreadable(why: str) -> CelError:
    return fault("bad-sql", f"cannot read the SQL for certain: {why}", "write it more plainly, or name its dialect")


def _too_deep() -> CelError:
    return fault("too-deep", "the SQL nests too deeply", "split it")


def _parse(text: str, dialect: Dialect, *, explained: bool = False) -> tuple[list[Token], list[exp.Expr]]:
    """The tokens and the statements. `EXPLAIN` counts as what it explains, since `ANALYZE` runs that."""
    reset = _parsing.set(True)
    try:
        tokens = dialect.tokenize(text)
        _check_length(tokens)
        _check_depth(tokens, dialect)
        # The parser backtracks, so the nodes that it may make are what bounds its time.
        trees = dialect.parser(max_nodes=500 + 3 * len(tokens)).parse(tokens, text)
    except CelError:
        raise
    except Exception as error:  # Odd input makes sqlglot raise more than its own errors.
        if isinstance(error.__cause__ or error, RecursionError):
            raise _too_deep() from None
        raise _unreadable(brief(str(error).partition("\n")[0])) from None
    finally:
        _parsing.reset(reset)
    statements = []
    for tree in trees:
        if isinstance(tree, exp.Command) and tree.name.upper() == "EXPLAIN" and not explained:
            inner_tokens, inner = _parse(_EXPLAIN.sub("", tree.text("expression"), count=1), dialect, explained=True)
            tokens += inner_tokens
            _check_length(tokens)
            statements += inner
        elif tree is not None and not isinstance(tree, exp.Semicolon):
            statements.append(tree)
    if not statements:
        raise _unreadable("it has no statement")
    return tokens, statements


def _check_length(tokens: list[Token]) -> None:
    if len(tokens) > MAX_TOKENS:
        raise fault("too-long", f"the SQL has more than {MAX_TOKENS:,} words and symbols", "split it")


def _check_depth(tokens: list[Token], dialect: Dialect) -> None:
    after_types: list[bool] = []  # for each open bracket
    for before, token in pairwise(tokens):
        if token.token_type in (TokenType.L_PAREN, TokenType.L_BRACKET):
            after_types.append(before.token_type in dialect.parser_class.TYPE_TOKENS)
            if len(after_types) > MAX_DEPTH or sum(after_types) > _MAX_TYPE_DEPTH:
                raise _too_deep()
        elif token.token_type in (TokenType.R_PAREN, TokenType.R_BRACKET):
            del after_types[-1:]


def _is_writing_word(token: Token) -> bool:
    is_quoted = token.token_type == TokenType.IDENTIFIER or token.token_type.name.endswith("STRING")
    return not is_quoted and token.text.upper() in _WRITING_WORDS


def _is_show(statement: exp.Expr) -> bool:
    return isinstance(statement, exp.Command) and bool(
        statement.name.upper() == "SHOW" and re.fullmatch(r"[\w. ]+", statement.text("expression"))
    )


def _only_reads(statement: exp.Expr) -> bool:
    if _is_show(statement):
        return True
    if not isinstance(statement, _READS) or statement.find(*_CHANGES):
        return False
    return not any(column.name.lower() == "nextval" for column in statement.find_all(exp.Column))  # as in Oracle


def _names_its_tables(statement: exp.Expr) -> bool:
    if isinstance(statement, exp.Create | exp.Drop | exp.Alter):
        is_of_tables = statement.args.get("kind") in ("TABLE", "VIEW")
    else:
        is_of_tables = isinstance(statement, (*_NAME_THEIR_TABLES, exp.TruncateTable))
    return _is_show(statement) or (is_of_tables and not statement.find(exp.Command))


def _tables(statement: exp.Expr) -> Iterator[str]:
    """A table in a schema is given with it and without, so that neither spelling gets round a list."""
    for table in statement.find_all(exp.Table):
        if table.name and not _is_with_query(table):
            yield table.name.lower()
            yield ".".join(part.name for part in table.parts).lower()
    for test in statement.find_all(exp.In):  # SQLite has `x IN table`.
        if field := test.args.get("field"):
            yield field.name.lower()


def _is_with_query(table: exp.Table) -> bool:
    """Whether the name surely means a query of a `WITH` around it."""
    if table.db or not isinstance(table.parent, exp.From | exp.Join):
        return False
    node: exp.Expr = table
    while parent := node.parent:
        if isinstance(parent, exp.With):
            visible = parent.expressions if parent.recursive else parent.expressions[: node.index or 0]
        else:
            visible = [] if isinstance(node, exp.With) else getattr(parent, "ctes", [])
        if any(_same_name(query.args["alias"].this, table.this) for query in visible):
            return True
        node = parent
    return False


def _same_name(a: exp.Expr, b: exp.Expr) -> bool:
    """Databases fold letter case in different ways, so only the very same spelling counts."""
    return a.name == b.name and a.args.get("quoted") == b.args.get("quoted")
