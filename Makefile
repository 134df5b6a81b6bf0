PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m uv pip install --quiet --python $(BIN)/python
EXTRAS := postgres,rabbitmq,sqs,mcp,pydantic-ai,langchain,agent-sdk,otel,sql,temporal

# Without cached bytecode, each process that a test starts would compile the SDKs again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint dev

demo: $(VENV)/.installed
	$(BIN)/policyloop demo

test: lint
	$(BIN)/pytest -q --numprocesses=2 --dist=loadfile

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/policyloop lint --strict policies policyloop/policy/builtin
	$(BIN)/policyloop test --coverage 100 policies policyloop/policy/builtin

dev: $(VENV)/.dev-installed

$(VENV)/.created:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv
	touch $@

$(VENV)/.installed: $(VENV)/.created pyproject.toml
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev-installed: $(VENV)/.created pyproject.toml
	$(INSTALL) $(RESOLUTION) --editable '.[$(EXTRAS)]' --group dev --group bench
	touch $@
