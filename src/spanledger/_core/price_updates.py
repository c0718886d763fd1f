"""Downloads the price list every hour, if the `update_prices` setting is on."""

import weakref
from typing import Any

from .._support import warn_once
from .._support.faults import log
from .._support.worker import BackgroundWorker
from .prices import Prices

EVERY_S = 3600


def keep_fresh(prices: Prices) -> None:
    """Update the list of `prices` now, and then every hour for as long as `prices` is in use.

    A forked child must call this again. We do not use `UpdatePrices.start`, because its thread does not survive a
    fork, and because it would also replace the list for the app's own use of genai-prices.
    """
    download = _Downloader(prices).download
    worker = BackgroundWorker(download, EVERY_S)
    finalizer = weakref.finalize(prices, worker.stop)
    finalizer.atexit = False
    worker.submit(download)


class _Downloader:
    """Downloads the list for one `Prices`, without keeping that object alive."""

    def __init__(self, prices: Prices) -> None:
        self._prices = weakref.ref(prices)
        # genai-prices' updater remembers the last download, so that an unchanged list is not sent again.
        self._updater: Any = None

    def download(self) -> None:
        try:
            from genai_prices import UpdatePrices

            if self._updater is None:
                self._updater = UpdatePrices()
            snapshot = self._updater.fetch()
        except Exception as error:
            message = "could not download the price list (%s). The last one stays in use, and we try again every hour."
            warn_once("update_prices", message, type(error).__name__)
            log.debug("spanledger: could not download the price list", exc_info=error)
            return

        prices = self._prices()
        if snapshot is not None and prices is not None:
            prices.use_list(snapshot)
