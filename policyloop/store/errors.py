class StoreError(Exception):
    """The store or a target failed. The text holds no password."""


class LeaseLost(StoreError):
    """The run's lease lapsed and someone else took the run over, so this worker must do nothing more."""


class WrongStore(StoreError):
    """The letter belongs to another store, so a claim in this one would not keep it from being resumed there too."""


class AlreadyResumed(Exception):
    """The letter is being resumed by another worker, or was dealt with already."""


class ChatBusy(Exception):
    """Another message of this chat is under way. Nothing was run or stored."""


class CannotAnswer(ValueError):
    """The letter takes no such answer or finding now."""


class NoSuchLetter(KeyError):
    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would put it in quotes


def chat_busy(name: str) -> ChatBusy:
    return ChatBusy(f"another message of the chat {name!r} is under way: try again when it has ended")
