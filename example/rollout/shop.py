"""A service that keeps the prices in memory, and refuses a version in which one is 0."""

import sys
import time
from collections.abc import Mapping
from typing import Any

from snapsync import Client


def validate(prices: Mapping[str, Any]) -> None:
    for name, product in prices.items():
        if product["price"] == 0:
            raise ValueError(f"the price of {name} is 0")


with Client([sys.argv[1]], name="shop") as client:
    prices = client.dataset("prices", validate=validate)
    while True:
        print(f"version {prices.version}: tea costs {prices['tea']['price']}", flush=True)
        time.sleep(2)
