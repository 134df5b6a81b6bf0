"""Bash's grammar: from a text to its simple commands, on every branch and in every function."""

import re

from policyloop.cel.errors import brief
from policyloop.cel.shell.words import CHARS_PER_PIECE, Reading, Word, WordReader, literal, uncertain

_WORD_ENDS = r"(?=(?:\\\n)*+(?:[ \t\n|&;()]|[<>](?!\()|\Z))"
_CLOSER = re.compile(rf"\)|;;&|;;|;&|\Z|(?:then|elif|else|fi|do|done|esac|\}}){_WORD_ENDS}")
_OPENER = re.compile(rf"\(\(|\(|(?:if|while|until|for|select|case|function|\{{|\[\[){_WORD_ENDS}")
_PREFIX = re.compile(rf"(?:!|time(?:[ \t]+-p)?+(?![ \t]+-)){_WORD_ENDS}")
_SEPARATOR = re.compile(r";(?![;&])|&|(?=\n)")
_PIPE = re.compile(r"\|&|\|(?!\|)")
_REDIRECT = re.compile(r"(?:([0-9]++|\{\w++\})(?!&))?(<<<|<<-|<<|<&|<>|>>|>&|>\||&>>|&>|[<>](?!\())")
# Patterns that few commands need are compiled on first use.
_ASSIGNMENT = r"""(?a)([A-Za-z_]\w*+)(?:\[(?:[^][\\'"]|"[^"\\]*+"|'[^']*+'|\[[\w$@]*+\])*+\])?\+?="""
_RESERVED = {"if", "then", "elif", "else", "fi", "for", "while", "until", "do", "done", "case", "esac", "!", "{", "}"}


class Redirection:
    def __init__(self, descriptor: str, operator: str, target: Word) -> None:
        self.operator, self.target = operator, target
        self.is_input = int(descriptor) == 0 if descriptor.isdigit() else not descriptor and operator[0] == "<"
        self.content = target if operator == "<<<" else None  # a here-document's is set when its line ends


class Simple:
    """A simple command. `outer` has the redirections of the compound commands around it."""

    def __init__(self) -> None:
        self.words: list[Word] = []
        self.assignments: list[str] = []
        self.redirections: list[Redirection] = []
        self.outer: list[Redirection] = []
        self.is_piped = False


def parse(text: str, reading: Reading) -> list[Simple]:
    """The simple commands in a text. Those in a substitution come before the command that uses it."""
    found: list[Simple] = []
    _Parser(text, reading, found).whole()
    return found


class _Parser(WordReader):
    def __init__(self, text: str, reading: Reading, found: list[Simple]) -> None:
        super().__init__(text, reading)
        reading.count(len(text) // CHARS_PER_PIECE)
        if "\0" in text:
            raise uncertain("it has a NUL")
        if "\\\n" in text and re.search(r"[$(<&]\\\n[\\({\['\"<>-]|\$\\\n\w", text):
            raise uncertain("a backslash joins two lines in the middle of an operator")
        self.found = found
        self.documents: list[tuple[Redirection, bool]] = []  # those still to be read, and whether each is quoted
        self.substitutions = 0  # how many are open
        self.after_document = False  # one has been read inside them

    def whole(self) -> None:
        self.commands("")
        self._require_no_documents()

    def script(self, text: str) -> None:
        _Parser(text, self.reading, self.found).whole()

    def substitution(self) -> None:
        waiting, self.documents = self.documents, []
        self.substitutions += 1
        self.commands(")")
        self._require_no_documents()
        self.substitutions -= 1
        self.after_document = self.after_document and self.substitutions > 0
        self.documents = waiting

    def commands(self, *closers: str) -> str:
        """Read commands up to and including one of `closers`, and return it. The end of the text is `""`."""
        with self.reading.deeper():
            self._skip_lines()
            while not (closer := _CLOSER.match(self.text, self.at)):
                self._pipeline()
                while self.accept("&&") or self.accept("||"):
                    self._skip_lines()
                    self._pipeline()
                if self.after_document and self.peek() == ";":  # Bash 5.2 can lose it, and join two commands.
                    raise uncertain("a `;` follows a here-document inside a substitution")
                if not self.take(_SEPARATOR) and not _CLOSER.match(self.text, self.at):
                    raise self.unexpected()
                self._skip_lines()
        if closer[0] not in closers:
            raise self.unexpected()
        self.at = closer.end()
        return closer[0]

    def _skip_lines(self) -> None:
        self.skip_blanks()
        while self.accept("\n"):
            self.reading.count()
            documents, self.documents = self.documents, []
            for redirection, is_quoted in documents:
                self._document(redirection, is_quoted)
            self.skip_blanks()

    def _keyword(self, word: str) -> bool:
        return self.take(re.compile(word + _WORD_ENDS)) is not None

    def _pipeline(self) -> None:
        while self.take(_PREFIX):
            self.reading.count()
            self.skip_blanks()
        self._command()
        while self.take(_PIPE):
            self._skip_lines()
            first = len(self.found)
            self._command()
            for simple in self.found[first:]:
                simple.is_piped = True

    def _command(self) -> None:
        if _OPENER.match(self.text, self.at):
            self._compound()
        else:
            self._simple()

    def _simple(self) -> None:
        simple = Simple()
        while True:
            if redirection := self._redirection():
                simple.redirections.append(redirection)
            elif self.peek() in "\n;&|()":
                break
            else:
                self._argument(simple)
            self.skip_blanks()
        if self.peek() == "(" and len(simple.words) == 1:
            self._function_body()
        elif simple.words and simple.words[0].text in _RESERVED:
            raise uncertain(f"bash does not expect {brief(simple.words[0].text)}")
        elif simple.words or simple.redirections:
            self.found.append(simple)
        elif not simple.assignments:
            raise self.unexpected()

    def _argument(self, simple: Simple) -> None:
        start = self.at
        word = self.word()
        assignment = re.compile(_ASSIGNMENT).match(self.text, start, self.at) if "=" in word.text else None
        if assignment and assignment.end() == self.at and self.accept("("):
            name = assignment[1]
            for item in self._array():
                self.reading.assign(name, item.text)
            word = Word(self.text[start : self.at], word.text, "", is_literal=False)
        elif assignment:  # After a program too, which may be `export` or `env`.
            self.reading.assign(assignment[1], word.text.partition("=")[2])
        if assignment and not simple.words:
            simple.assignments.append(word.text)
        else:
            simple.words.append(word)

    def _array(self) -> list[Word]:
        items = []
        self._skip_lines()
        while not self.accept(")"):
            items.append(self.word())
            if items[-1].text.startswith("[") and "]=" not in items[-1].text:  # A subscript may hold spaces.
                raise self.unexpected()
            self._skip_lines()
        if self.peek() not in " \t\n;&|)":
            raise self.unexpected()
        return items

    def _redirection(self) -> Redirection | None:
        match = self.take(_REDIRECT)
        if match is None:
            return None
        self.skip_blanks()
        descriptor, operator, start = match[1] or "", match[2], self.at
        target = self.word()
        # `>&-` is a whole operator, so a word may follow it directly.
        if len(descriptor) > 9 or (operator[-1] == "&" and target.text.startswith("-") and self.at > start + 1):
            raise uncertain(f"it has {brief(self.text[match.start() : self.at])}")
        redirection = Redirection(descriptor, operator, target)
        if operator in ("<<", "<<-"):
            written = self.text[start : self.at]
            if "$" in written or "\n" in written or not target.is_literal:
                raise uncertain(f"a here-document ends with {brief(written)}")
            self.documents.append((redirection, written != target.text))
        return redirection

    def _document(self, redirection: Redirection, is_quoted: bool) -> None:
        end, lines = redirection.target.text, []
        while True:
            if not self.peek():
                raise uncertain(f"no line {brief(end)} ends the here-document")
            line = self._line(joins=not is_quoted)
            if redirection.operator == "<<-":
                line = line.lstrip("\t")
            if line == end:
                break
            if self.substitutions and line.startswith(end) and ")" in line:  # Some versions of bash end it here.
                raise uncertain(f"{brief(line)} may end the here-document")
            lines.append(line + "\n")
        body = "".join(lines)
        self.after_document = self.substitutions > 0
        if is_quoted:
            redirection.content = literal(body)
        else:
            with self.reading.deeper():
                redirection.content = _Parser(body, self.reading, self.found).document()

    def _line(self, *, joins: bool) -> str:
        """A line of a here-document. If it `joins`, a backslash at its end makes it one with the next."""
        self.reading.count()
        match = self.take(re.compile(r"((?:[^\\\n]++|\\[\s\S]?)*+)\n?" if joins else r"([^\n]*+)\n?"))
        line = match[1] if match else ""
        return line.replace("\\\n", "")

    def _require_no_documents(self) -> None:
        if self.documents:
            raise uncertain("a here-document has no body")

    def _compound(self) -> None:
        opener = self.take(_OPENER)
        first = len(self.found)
        match opener and opener[0]:
            case "(":
                self.commands(")")
            case "{":
                self.commands("}")
            case "((":
                self.arithmetic()
            case "[[":
                self._test()
            case "if":
                self._if()
            case "while" | "until":
                self.commands("do")
                self.commands("done")
            case "for" | "select":
                self._for()
            case "case":
                self._case()
            case "function":
                self.skip_blanks()
                self.word()
                self._function_body()
            case _:
                raise self.unexpected()
        self._redirect_all(first)

    def _redirect_all(self, first: int) -> None:
        """Give the redirections after a compound command to the commands in it, which start at `first`."""
        last, redirections = len(self.found), []
        self.skip_blanks()
        while redirection := self._redirection():
            redirections.append(redirection)
            self.skip_blanks()
        if redirections:
            inside = self.found[first:last]
            if not inside:
                inside = [Simple()]
                self.found += inside
            self.reading.count(len(inside) * len(redirections))
            for simple in inside:
                simple.outer[:0] = redirections

    def _function_body(self) -> None:
        self.take(re.compile(r"[ \t]*\([ \t]*\)"))
        self._skip_lines()
        with self.reading.deeper():
            self._compound()

    def _if(self) -> None:
        closer = "elif"
        while closer == "elif":
            self.commands("then")
            closer = self.commands("elif", "else", "fi")
        if closer == "else":
            self.commands("fi")

    def _for(self) -> None:
        self.skip_blanks()
        if self.accept("(("):
            self.arithmetic()
        else:
            name = self.word().text
            self._skip_lines()
            if self._keyword("in"):
                self.skip_blanks()
                while self.peek() not in ";\n":
                    self.reading.assign(name, self.word().text)
                    self.skip_blanks()
        self.skip_blanks()
        self.accept(";")
        self._skip_lines()
        if not self._keyword("do"):
            raise self.unexpected()
        self.commands("done")

    def _case(self) -> None:
        self.skip_blanks()
        self.word()
        self._skip_lines()
        if not self._keyword("in"):
            raise self.unexpected()
        self._skip_lines()
        while not self._keyword("esac"):
            self.accept("(")
            self._patterns()
            if self.commands(";;", ";&", ";;&", "esac") == "esac":
                return
            self._skip_lines()

    def _patterns(self) -> None:
        while True:
            self.skip_blanks()
            self.word()
            self.skip_blanks()
            if self.accept(")"):
                return
            if not self.accept("|"):
                raise self.unexpected()

    def _test(self) -> None:
        """Read the inside of `[[ ]]`, where operators compare and group, and run nothing."""
        is_regex = False
        self._skip_lines()
        while not self._keyword(r"\]\]"):
            self.reading.count()
            if is_regex or not self.take(re.compile(r"&&|\|\||[()]|!(?=\()|[<>](?!\()")):
                start = self.at
                self.word(is_regex=is_regex)
                is_regex = self.text[start : self.at] == "=~"
            self._skip_lines()
