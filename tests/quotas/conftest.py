from tests.dlq.conftest import dlq, local, postgres, store, store_url

__all__ = ["dlq", "local", "postgres", "store", "store_url"]
