class StoreError(Exception):
    """The store or a target failed. The text holds no password."""


class LeaseLost(StoreError):
    """The run's lease lapsed and someone else took the run over, so this worker must do nothing more."""


class WrongStore(StoreError):
    """A redrive read the letter from one store, and the engine would claim it in another."""


class AlreadyResumed(Exception):
    """The letter is being resumed by another worker, or was dealt with already."""


class NoSuchLetter(KeyError):
    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would put it in quotes
