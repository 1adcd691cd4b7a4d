"""The program of a worker process: it answers its parent's calls until the parent goes."""

from __future__ import annotations

import os
import shutil
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from typing import NoReturn

from looptir.ir.errors import LooptirError

IDLE_SECONDS = 60  # A worker that nobody stops gives back its memory, the GPU's too.


def serve(socket: str, folder: str) -> None:
    def leave() -> NoReturn:
        shutil.rmtree(folder, ignore_errors=True)
        os.killpg(os.getpid(), signal.SIGKILL)  # Its compilers and simulations go with it.
        raise SystemExit

    def outlive_nobody() -> None:
        sys.stdin.buffer.read()  # This ends when the parent does, however that happens.
        leave()

    threading.Thread(target=outlive_nobody, daemon=True).start()
    parent = Connection(int(socket))
    try:
        while parent.poll(IDLE_SECONDS):
            function, arguments = parent.recv()
            try:
                answer = ("returned", function(*arguments))
            except LooptirError as error:
                answer = ("raised", error)
            except Exception:
                answer = ("crashed", traceback.format_exc())
            parent.send(answer)
    except (EOFError, OSError):
        pass
    leave()
