"""Downloads the price list from time to time, under the `update_prices` setting."""

import weakref
from functools import partial
from typing import Any

from .._support import warn_once
from .._support.faults import log
from .._support.worker import BackgroundWorker
from .prices import Prices

EVERY_S = 3600


def keep_fresh(prices: Prices) -> None:
    """Now, and then every hour for as long as `prices` is in use. A forked child must call it again.

    Not through `UpdatePrices.start`, whose thread does not survive a fork, and which would replace the list for the
    app's own use of genai-prices too.
    """
    download = partial(_download, weakref.ref(prices), [])
    worker = BackgroundWorker(download, EVERY_S)
    weakref.finalize(prices, worker.stop).atexit = False
    worker.submit(download)


def _download(reference: weakref.ref[Prices], updaters: list[Any]) -> None:
    """`updaters` keeps the one object that remembers the last download, so that an unchanged list is not sent again."""
    try:
        from genai_prices import UpdatePrices

        updaters[:] = updaters or [UpdatePrices()]
        snapshot = updaters[0].fetch()
    except Exception as error:
        message = "could not download the price list (%s). The last one stays in use, and we try again every hour."
        warn_once("update_prices", message, type(error).__name__)
        log.debug("spanledger: could not download the price list", exc_info=error)
        return
    if snapshot is not None and (prices := reference()):
        prices.use_list(snapshot)
