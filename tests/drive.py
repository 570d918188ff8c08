"""A stand-in for a folder on Google Drive."""

import errno
import os


class Killed(BaseException):
    pass


class Drive:
    """Counts the bytes of all that is deleted or renamed over, has no fsync, and is dead after `steps` changes."""

    def __init__(self, monkeypatch):
        self.trash, self.steps = 0, float("inf")
        for name, trashed in (("unlink", 0), ("replace", 1), ("truncate", None)):
            monkeypatch.setattr(os, name, self.watched(getattr(os, name), trashed))
        monkeypatch.setattr(os, "fsync", self.unsupported)

    def unsupported(self, _):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    def watched(self, change, trashed):
        def call(*arguments):
            self.steps -= 1
            if self.steps < 0:
                raise Killed
            if trashed is not None and os.path.exists(arguments[trashed]):
                self.trash += os.path.getsize(arguments[trashed])
            change(*arguments)

        return call
